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
    return 32 * round(_unrounded_batch(rows) / 32)


def _unrounded_batch(rows: int) -> float:
    return float(np.clip(rows / 64, 32, 1024))


def steps(rows: int, dim: int, batch: int) -> int:
    """The default number of steps. Another batch size than the default keeps the number of epochs."""
    # A dim below `NARROW` needs more steps. Small data has many epochs already, and gets only the square
    # root of that factor.
    usual = np.clip(rows, 120, 500) * epoch_factor(dim) ** 0.5
    count = max(usual, 5 * epoch_factor(dim) * rows / _unrounded_batch(rows))
    return max(1, round(count * batches_per_epoch(rows, batch) / batches_per_epoch(rows, batch_size(rows))))


def learning_rate(situation: Situation) -> float:
    """The default learning rate, which grows as √batch and falls as 1 / √dim.

    A gradient's noise falls as 1 / √batch. And Adam moves each coordinate by about the learning rate, so a
    unit vector turns by that times √dim.
    """
    return situation.rate(0.005 * (batch_size(situation.data.rows) / situation.head.dim) ** 0.5)


def logit_gap(situation: Situation) -> float:
    """How far the right class's logit should lie above the others'. It is more for many classes.

    A small gap also keeps a model from fitting its rows too closely. Dense rows have too few features for
    that to help, so they get at least the gap that suits a class for every four rows.
    """
    data = situation.data
    for_one_label = 1.4 * math.log(max(data.classes, 20, data.rows / 4 if data.kind == "dense" else 0))
    if situation.labels_compete:
        # They share the probability, so none needs all of it.
        return for_one_label / data.labels_per_row**0.2
    # Each label must be likely on its own, and an input among n unrelated classes has a cosine of only 1/√n
    # with each. Many labels of one row tend to be related, hence the cap.
    return for_one_label * min(data.labels_per_row**0.5, 2)


def logit_scale(situation: Situation, radius: float) -> float:
    """The logit scale that gives `logit_gap`, for an encoder whose output has the length `radius`."""
    head = situation.head
    # The output's length as the head sees it, after scaling and clipping.
    reach = min(radius * head.input_scale, head.max_norm or math.inf, 20 * head.unit_length)
    return round(logit_gap(situation) / head.logit_gap(reach), 2)
