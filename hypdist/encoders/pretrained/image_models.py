"""How the image models' families describe themselves, and name their weights."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import numpy as np

from hypdist.choices import Json
from hypdist.encoders.images.pictures import Pictures
from hypdist.encoders.pretrained.hub import Tensors, Weights, read_json
from hypdist.encoders.pretrained.vision import VisionShape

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


def describe(folder: Path, config: Json) -> Pictures:
    steps, width, dino = (
        read_json(folder / "preprocessor_config.json"),
        config["hidden_size"],
        config["model_type"] == "dinov2",
    )
    mean, deviation = (steps.get(f"image_{name}", [0.5] * 3) for name in ("mean", "std"))
    shape = VisionShape(
        width,
        int(width * config["mlp_ratio"]) if dino else config["intermediate_size"],
        config["num_hidden_layers"],
        config["num_attention_heads"],
        config["hidden_act"],
        config.get("layer_norm_eps", 1e-12),
        config["patch_size"],
        dino,
        *((mean, deviation) if steps.get("do_normalize", True) else ([0] * 3, [1] * 3)),
    )

    def side(size: Json) -> int:
        return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else int(size)

    scaled, crops = steps.get("size", 224), bool(steps.get("do_center_crop"))
    size = side(steps["crop_size"] if crops else scaled)
    squash = "height" in scaled if isinstance(scaled, dict) else not crops
    return Pictures(size, size / side(scaled), squash, steps.get("resample", 2), dataclasses.asdict(shape))


def weights(tensors: Tensors, shape: VisionShape, size: int) -> Weights:
    first, grid = np.split(tensors["embeddings.position_embeddings"][0], [1])
    matrix = _bicubic(old := math.isqrt(len(grid)), size // shape.patch)
    grid = np.einsum("ia,jb,abw->ijw", matrix, matrix, grid.reshape(old, old, -1), optimize=True)
    yield "positions", np.vstack([first + tensors["embeddings.cls_token"][0], *grid])
    yield from tensors.module("patches", ["embeddings.patch_embeddings.projection"])
    yield from tensors.module("norm", ["layernorm"])
    yield from tensors.layers(shape.layers, _DINO_LAYER if shape.scaled else _VIT_LAYER)
    for index in range(shape.layers if shape.scaled else 0):
        for number, name in enumerate(("first", "second"), 1):
            yield f"layers.{index}.{name}_scale", tensors[f"layer.{index}.layer_scale{number}.lambda1"]


def _bicubic(old: int, new: int) -> np.ndarray:
    """Keys' interpolation as a matrix, with a = −¾ as these models were trained. `jax.image` has −½."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, matrix = np.abs(taps - centres), np.zeros((new, old), np.float32)
    shares = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return matrix
