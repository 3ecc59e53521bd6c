"""Small folders of images, in which each class is a bright patch of its own place and colour."""

import numpy as np
from PIL import Image

CLASSES = ["007", "7", "é a", "top"]


def pixels(label, seed):
    values = np.random.default_rng(seed).integers(0, 60, (16, 16, 3), np.uint8)
    row, column = divmod(CLASSES.index(label), 2)
    values[8 * row + 1 : 8 * row + 7, 8 * column + 1 : 8 * column + 7] += np.uint8(
        [180 * row, 180 * column, 180 - 180 * row * column]
    )
    return values


def write_folder(folder, count=22, seed=0):
    for index in range(count):
        (folder / (label := CLASSES[index % 4])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(label, seed + index)).save(folder / label / f"{index}.png")
    return folder
