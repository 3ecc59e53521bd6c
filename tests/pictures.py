"""Small folders of images, in which each class is a bright patch in a place of its own."""

import numpy as np
from PIL import Image

CLASSES = ["007", "7", "é a", "top"]


def pixels(label, seed):
    values = np.random.default_rng(seed).integers(0, 60, (16, 16, 3), np.uint8)
    row, column = divmod(CLASSES.index(label), 2)
    values[8 * row + 1 : 8 * row + 7, 8 * column + 1 : 8 * column + 7] += 180
    return values


def write_folder(folder, count=22, seed=0):
    for index in range(count):
        (folder / (label := CLASSES[index % 4])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(label, seed + index)).save(folder / label / f"{index}.png")
    return folder
