"""How the image models' families describe themselves, and name their weights."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import numpy as np

from hypdist.encoders.images.pictures import Pictures
from hypdist.encoders.pretrained import preprocessors
from hypdist.encoders.pretrained.architectures import Keys, stack_of
from hypdist.encoders.pretrained.files import ConfigFile
from hypdist.encoders.pretrained.tensors import Tensors, Weights
from hypdist.encoders.pretrained.vision import VisionShape
from hypdist.errors import UsageError

FAMILIES = ("vit", "dinov2")

_ATTENTION = {
    "query_key_value": [f"attention.attention.{name}" for name in ("query", "key", "value")],
    "mix": ["attention.output.dense"],
}
_VIT_LAYER = _ATTENTION | {
    "first_norm": ["layernorm_before"],
    "second_norm": ["layernorm_after"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
}
_DINO_LAYER = _ATTENTION | {
    "first_norm": ["norm1"],
    "second_norm": ["norm2"],
    "up": ["mlp.fc1"],
    "down": ["mlp.fc2"],
}


def describe(folder: Path, config: ConfigFile) -> Pictures:
    dino = config["model_type"] == "dinov2"
    if dino:
        inner = int(config.count("hidden_size") * config["mlp_ratio"])
        config = ConfigFile(config.path, config | {"intermediate_size": inner})
    config.require_value("num_channels", 3, "hypdist gives a model three colours")
    if "image_size" in config:
        _side(config, "image_size")  # The position embeddings must lie on a square.
    epsilon = config.get("layer_norm_eps", 1e-6 if dino else 1e-12)
    stack = stack_of(config, Keys(), epsilon, [] if config.get("qkv_bias", True) else ["query_key_value"])
    steps, patch = preprocessors.read(folder, config["model_type"]), _side(config, "patch_size")
    if patch > steps.size:
        config.refuse("patch_size", f"its preprocessor makes images of only {steps.size} pixels a side")
    shape = VisionShape(**vars(stack), patch=patch, scaled=dino, mean=steps.mean, deviation=steps.deviation)
    kept = steps.size / steps.scaled
    return Pictures(steps.size, kept, steps.squash, steps.resample, dataclasses.asdict(shape))


def _side(config: ConfigFile, key: str) -> int:
    match config[key]:
        case int(side) if side > 0:
            return side
        case [int(height), int(width)] if height == width > 0:
            return height
    config.refuse(key, "hypdist needs a square")


def weights(tensors: Tensors, shape: VisionShape, size: int) -> Weights:
    """The model's weights, with its position embeddings resampled for images of `size` pixels a side."""
    # The first position is the class token's, and the others are the patches'.
    first, grid = np.split(tensors["embeddings.position_embeddings"][0], [1])
    if (old := math.isqrt(len(grid))) ** 2 != len(grid):
        raise UsageError(f"{tensors.path} has positions for {len(grid)} patches, which make no square")
    matrix = _bicubic(old, size // shape.patch)
    grid = np.einsum("ia,jb,abw->ijw", matrix, matrix, grid.reshape(old, old, -1), optimize=True)
    yield "positions", np.vstack([first + tensors["embeddings.cls_token"][0], *grid])
    yield from tensors.module("patches", ["embeddings.patch_embeddings.projection"])
    yield from tensors.module("norm", ["layernorm"])
    for index in range(shape.layers):
        yield from tensors.layer(index, _DINO_LAYER if shape.scaled else _VIT_LAYER, shape.unbiased)
    for index in range(shape.layers if shape.scaled else 0):
        for number, name in enumerate(("first", "second"), 1):
            yield f"layers.{index}.{name}_scale", tensors[f"layer.{index}.layer_scale{number}.lambda1"]


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix (new, old) of cubic interpolation along one axis.

    The cubic kernel's parameter is a = −¾, with which these models were trained. `jax.image` has −½.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, matrix = np.abs(taps - centres), np.zeros((new, old), np.float32)
    shares = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return matrix
