"""What an image model's preprocessor does to a picture, by its file and the defaults of its class."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hypdist.choices import Json
from hypdist.encoders.pretrained.files import ConfigFile

_VIT: dict[str, Json] = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "default_to_square"), True),
    "do_center_crop": False,
    "size": 224,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEIT = _VIT | {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224}
_BIT = _DEIT | {
    "size": 224,
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULTS = {"ViT": _VIT, "DeiT": _DEIT, "Bit": _BIT, "CLIP": _BIT}
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
_SQUARES = "hypdist's batches hold squares of one size"


class Preprocessor(NamedTuple):
    size: int
    """The side of the square that the model sees."""
    scaled: int
    """What the shorter side, or with `squash` each, is scaled to before that square is cropped."""
    squash: bool
    resample: int
    mean: list[float]
    deviation: list[float]
    """Of each colour, for pixels from 0 to 1. The file's own rescaling is folded into both."""


def read(folder: Path, family: str) -> Preprocessor:
    steps = _with_defaults(_file(folder), family)
    if not steps["do_resize"]:
        steps.refuse("do_resize", _SQUARES)
    for key, value in steps.items():
        if value and key.startswith("do_") and key not in _STEPS:
            steps.refuse(key, "hypdist does not have that step")
    if steps["resample"] not in range(6):
        steps.refuse("resample", "it must be the number of one of Pillow's filters")

    scaled, squash = _side(steps, "size", steps["default_to_square"])
    size, square = _side(steps, "crop_size", True) if steps["do_center_crop"] else (scaled, squash)
    if not square:
        key = "crop_size" if steps["do_center_crop"] else "do_center_crop"
        steps.refuse(key, f"then an image keeps its proportions, and {_SQUARES}")
    if size > scaled:
        steps.refuse("crop_size", f"hypdist does not pad an image, which is scaled to {scaled}")

    mean, deviation = np.zeros(3), np.ones(3)
    if steps["do_normalize"]:
        mean, deviation = _colours(steps, "image_mean"), _colours(steps, "image_std")
    white = 255 * steps["rescale_factor"] if steps["do_rescale"] else 255
    if white <= 0 or not deviation.all():
        steps.refuse("rescale_factor" if white <= 0 else "image_std", "it must be positive")
    mean, deviation = mean / white, deviation / white
    return Preprocessor(size, scaled, squash, steps["resample"], mean.tolist(), deviation.tolist())


def _file(folder: Path) -> ConfigFile:
    combined = ConfigFile.read(folder / "processor_config.json", optional=True)
    if "image_processor" in combined:
        return ConfigFile(combined.path, combined["image_processor"])
    return ConfigFile.read(folder / "preprocessor_config.json")


def _with_defaults(file: ConfigFile, family: str) -> ConfigFile:
    file.require_unset({"auto_map": "a model's own code never runs"})
    key = "image_processor_type" if file.get("image_processor_type") else "feature_extractor_type"
    usual = "Bit" if family == "dinov2" else "ViT"
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", file.get(key) or usual)
    if name not in _DEFAULTS:
        file.refuse(key, f"hypdist knows the preprocessors of {', '.join(_DEFAULTS)}")
    return ConfigFile(file.path, _DEFAULTS[name] | file)


def _side(steps: ConfigFile, key: str, number_is_square: bool) -> tuple[int, bool]:
    """The length that a size gives, and whether it is that of both sides or only of the shorter."""
    size = steps[key]
    if isinstance(size, dict):
        size = {name: value for name, value in size.items() if value is not None}
    match size:
        case int(side) if side > 0:
            return side, number_is_square
        case {"shortest_edge": int(side)} if side > 0 and len(size) == 1:
            return side, False
        case {"height": int(side), "width": int(other)} | [int(side), int(other)]:
            if side == other > 0 and len(size) == 2:
                return side, True
    steps.refuse(key, f"{_SQUARES}, so it needs a shortest_edge alone, or a height that equals the width")


def _colours(steps: ConfigFile, key: str) -> np.ndarray:
    values = np.asarray(steps[key], float)
    if values.shape not in ((), (3,)) or not np.isfinite(values).all():
        steps.refuse(key, "it must be one number, or one for each of three colours")
    return np.broadcast_to(values, 3)
