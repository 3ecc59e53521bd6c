"""The default schedule and scales. docs/training.md gives these rules, and how they were chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from hypdist.choices import Optimizer
from hypdist.data.batches import batches_per_epoch
from hypdist.heads.spec import HeadSpec
from hypdist.model.spec import ModelSpec
from hypdist.parts import Statistics, Values

_RATE_FACTORS = {"adam": 1, "adagrad": 5, "sgd": 50}

NARROW = 32
"""Below this dim the classes are crowded, and take longer to find their places."""


def epoch_factor(dim: int) -> int:
    return 3 if dim < NARROW else 1


def _between(rows: int, anchors: Mapping[int, float]) -> float:
    """A power law from each count of rows to the next, and level beyond the ends."""
    return float(np.exp(np.interp(np.log(rows), np.log([*anchors]), np.log([*anchors.values()]))))


def _exponent(rows: int) -> float:
    """Small data has many epochs already, and gets the root of a narrow dim's factor."""
    return _between(rows, {10_000: 0.5, 32_000: 1})


def batch_size(rows: int) -> int:
    return 32 * round(_between(rows, {1000: 32, 10_000: 192, 32_000: 512, 100_000: 512, 250_000: 1024}) / 32)


def steps(rows: int, dim: int, batch: int) -> int:
    """With any other batch size than the default, the epochs stay the same."""
    count = _between(rows, {100: 120, 1000: 450, 10_000: 520, 42_000: 560, 100_000: 1400, 10**6: 4900})
    count *= max(1, rows / 10**6) * epoch_factor(dim) ** _exponent(rows)
    return max(1, round(count * batches_per_epoch(rows, batch) / batches_per_epoch(rows, batch_size(rows))))


def learning_rate(data: Statistics, head: HeadSpec, optimizer: Optimizer) -> float:
    """A row of length 1 turns by the rate times √dim."""
    rate = _between(data.rows, {1000: 0.007, 10_000: 0.004, 32_000: 0.014}) * (128 / head.dim) ** 0.5
    return _rounded(rate * _RATE_FACTORS[optimizer])


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _contrast(data: Statistics) -> float:
    """What the logits need between a class and its rivals: more for many rivals, less for shared targets."""
    return 1.4 * math.log(max(data.classes, 20)) / data.labels_per_row**0.2


def radius(data: Statistics, head: HeadSpec, logit_scale: float | None) -> float:
    """Of a bag's output. Crowded classes need the room further out; a given scale needs its own contrast."""
    suited = min(3, 2 * (math.log(max(data.classes, 20)) / head.dim) ** 0.5) * head.unit_length
    if logit_scale is None or head.contrast(1) == head.contrast(2):
        return _rounded(suited)
    radii = np.geomspace(0.05, 6, 100) * head.unit_length
    return _rounded(np.interp(_contrast(data) / logit_scale, [*map(head.contrast, radii)], radii).item())


def logit_scale(data: Statistics, head: HeadSpec, radius: float) -> float:
    reach = min(radius * head.input_scale, head.max_norm or math.inf, 20 * head.unit_length)
    return round(_contrast(data) / head.contrast(reach), 2)


def fine_tuning(data: Statistics, model: ModelSpec, optimizer: Optimizer) -> Values:
    """For inputs of length 1, and class rows that start at their examples' mean direction."""
    factor = _RATE_FACTORS[optimizer]
    return {
        "logit_scale": logit_scale(data, model.head, 1),
        "batch_size": 32 * round(_between(data.rows, {1000: 32, 10_000: 64, 100_000: 128, 10**6: 512}) / 32),
        "learning_rate": _rounded(factor * 0.04 / model.head.dim**0.5),
        "encoder_rate": _rounded(factor * 4e-4 * (384 / (data.width or 384)) ** 2),
    }


def from_scratch(data: Statistics, model: ModelSpec, optimizer: Optimizer) -> Values:
    """For the residual network."""
    factor = _RATE_FACTORS[optimizer]
    return {
        "batch_size": 32 * round(_between(data.rows, {1000: 32, 10_000: 128, 200_000: 128, 10**6: 512}) / 32),
        "learning_rate": _rounded(factor * 0.1 / model.head.dim**0.5),
        "encoder_rate": _rounded(factor * 3e-3),
        "margin": 0.3,
    }


def deep_epochs(rows: int, pretrained: bool) -> int:
    anchors = {100: 10, 1000: 6, 10_000: 4, 40_000: 3} if pretrained else {1000: 30, 10_000: 12, 100_000: 6}
    return round(_between(rows, anchors))
