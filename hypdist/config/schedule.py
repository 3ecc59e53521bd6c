"""The default batch size, steps and rate. docs/training.md gives these rules, and how they were chosen."""

from __future__ import annotations

import numpy as np

from hypdist.choices import Optimizer
from hypdist.data.batches import batches_per_epoch
from hypdist.heads.spec import NARROW, HeadSpec
from hypdist.model.spec import ModelSpec
from hypdist.parts import Statistics, Values

_RATE_FACTORS = {"adam": 1, "adagrad": 5, "sgd": 50}


def epoch_factor(dim: int) -> int:
    return 3 if dim < NARROW else 1


def _between(rows: int, anchors: dict[int, float]) -> float:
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
    few = 0.005 if data.kind == "text" else 0.003
    rate = _between(data.rows, {1000: 0.01, 5000: few, 10_000: 0.006, 32_000: 0.02})
    rate = float(f"{rate:.2g}") * _RATE_FACTORS[optimizer]
    return rate * min(1, 128 / head.dim) * head.rate_factor


def fine_tuning(data: Statistics, model: ModelSpec, optimizer: Optimizer) -> Values:
    """For inputs of length 1, and class rows that start at their examples' mean direction."""
    factor = _RATE_FACTORS[optimizer]
    sharpness = 1.55 * np.log(max(data.classes, 100)).item()  # More rivals take a wider margin.
    return {
        "logit_scale": round(sharpness / model.head.tuning.slope, 2),
        "batch_size": 32 * round(_between(data.rows, {1000: 32, 10_000: 64, 100_000: 128, 10**6: 512}) / 32),
        "learning_rate": float(f"{factor * 0.04 / model.head.dim**0.5:.2g}"),
        "encoder_rate": float(f"{factor * 4e-4 * (384 / (data.width or 384)) ** 2:.2g}"),
    }


def fine_tuning_epochs(rows: int) -> int:
    return round(_between(rows, {100: 10, 1000: 6, 10_000: 4, 40_000: 3}))
