"""The rules behind the default schedule and scales, which the kinds of encoder share or build on.

docs/defaults.md gives them in words.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hypdist.choices import Optimizer
from hypdist.data.batches import batches_per_epoch
from hypdist.heads.spec import HeadSpec
from hypdist.parts import Statistics

NARROW = 32
"""Below this dim the classes are crowded, and take longer to find their places."""


class Situation(NamedTuple):
    """What a default may depend on."""

    data: Statistics
    head: HeadSpec
    optimizer: Optimizer
    logit_scale: float | None
    """None if it is still to be chosen."""
    labels_compete: bool
    """Whether the loss divides one probability among a row's labels, as a softmax does."""

    def rate(self, for_adam: float) -> float:
        """The learning rate that suits this optimizer."""
        return to_two_digits(for_adam * {"adam": 1, "adagrad": 5, "sgd": 50}[self.optimizer])


def interpolated(rows: int, anchors: Mapping[int, float]) -> float:
    """The value for this many rows, from `anchors`, which maps some counts of rows to their values.

    It is linear between them on a log-log scale, and constant beyond the first and the last.
    """
    return float(np.exp(np.interp(np.log(rows), np.log([*anchors]), np.log([*anchors.values()]))))


def to_two_digits(value: float) -> float:
    """Rounds to two significant digits."""
    return float(f"{value:.2g}")


def batch_between(rows: int, anchors: Mapping[int, float]) -> int:
    return 32 * round(interpolated(rows, anchors) / 32)


def steps_between(rows: int, batch: int, epochs: Mapping[int, float]) -> int:
    """The steps in a whole number of epochs, which is `interpolated` from the anchors in `epochs`."""
    return round(interpolated(rows, epochs)) * batches_per_epoch(rows, batch)


def epoch_factor(dim: int) -> int:
    return 3 if dim < NARROW else 1


def batch_size(rows: int) -> int:
    return batch_between(rows, {1000: 32, 10_000: 192, 32_000: 512, 100_000: 512, 250_000: 1024})


def steps(rows: int, dim: int, batch: int) -> int:
    """The default number of steps. Another batch size than the default keeps the number of epochs."""
    count = interpolated(rows, {100: 120, 1000: 450, 10_000: 520, 42_000: 560, 100_000: 1400, 10**6: 4900})
    # A dim below `NARROW` needs more steps. Small data has many epochs already, and gets only the square
    # root of that factor.
    exponent = interpolated(rows, {10_000: 0.5, 32_000: 1})
    count *= max(1, rows / 10**6) * epoch_factor(dim) ** exponent
    return max(1, round(count * batches_per_epoch(rows, batch) / batches_per_epoch(rows, batch_size(rows))))


def learning_rate(situation: Situation) -> float:
    """The default learning rate, which falls as 1 / √dim.

    Adam moves each coordinate by about the learning rate, so a unit vector turns by that times √dim.
    """
    at_dim_128 = interpolated(situation.data.rows, {1000: 0.007, 10_000: 0.004, 32_000: 0.014})
    return situation.rate(at_dim_128 * (128 / situation.head.dim) ** 0.5)


def logit_gap(situation: Situation) -> float:
    """How far the right class's logit should lie above the others'. It is more for many classes."""
    for_one_label = 1.4 * math.log(max(situation.data.classes, 20))
    labels = situation.data.labels_per_row
    if situation.labels_compete:
        return for_one_label / labels**0.2  # They share the probability, so none needs all of it.
    # Each label must be likely on its own, and an input among n unrelated classes has a cosine of only 1/√n
    # with each. Many labels of one row tend to be related, hence the cap.
    return for_one_label * min(labels**0.5, 2)


def logit_scale(situation: Situation, radius: float) -> float:
    """The logit scale that gives `logit_gap`, for an encoder whose output has the length `radius`."""
    head = situation.head
    # The output's length as the head sees it, after scaling and clipping.
    reach = min(radius * head.input_scale, head.max_norm or math.inf, 20 * head.unit_length)
    return round(logit_gap(situation) / head.logit_gap(reach), 2)
