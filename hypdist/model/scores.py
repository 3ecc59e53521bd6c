"""From a row's best logits to its scores. The devices, the shortcut and exported programs all use this.

`xp` is NumPy or jax.numpy. A label's score does not depend on k, from 2 on, and the scores keep the order of
the logits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hypdist.choices import Json

Floats = Any
"""An array of `xp`."""

_LEAST_REST = 1e-3
"""A floor for 1 − p, of which float32 keeps few digits where p is near 1."""
_LEAST_LOG = -40.0
"""For the log-probability of an excluded class."""


class Evidence(NamedTuple):
    """All that some rows' scores depend on."""

    log_p: Floats
    """(rows, k), descending: the best log-probabilities, in the softmax of the logits times the sharpness."""
    logsumexp: Floats
    """(rows, 1), of those scaled logits."""
    has_own_class: Floats
    """(rows, 1): 1 if --exclude-own-class left a class out. Such a row is an inner node, and often harder."""


class ScoreMap(Protocol):
    @property
    def sharpness(self) -> float: ...

    def scores(self, rows: Evidence, xp: Any = np) -> Floats: ...


class Softmax:
    """The softmax loss's own probabilities."""

    sharpness = 1.0

    def scores(self, rows: Evidence, xp: Any = np) -> Floats:
        return xp.exp(rows.log_p)


def unlikely(classes: int) -> float:
    """The binary loss's bias, with which every class starts unlikely."""
    return -math.log(classes)


@dataclasses.dataclass(frozen=True)
class Sigmoid:
    """The binary loss's own probabilities."""

    bias: float
    sharpness = 1.0

    def scores(self, rows: Evidence, xp: Any = np) -> Floats:
        return sigmoid(rows.log_p + rows.logsumexp + self.bias, xp)


@dataclasses.dataclass(frozen=True)
class DecisionRule:
    """Which answers are accepted without review."""

    threshold: float
    target_precision: float
    back_off: bool = False
    """Whether an ancestor in the hierarchy answers where no class is sure enough."""
    accepts_unknown_words: bool = False
    """Whether a text may be accepted by its character n-grams alone."""


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Each score is the probability that its label is right. docs/decisions.md has the formulas."""

    sharpness: float
    """The inverse of the temperature."""
    best: Sequence[float]
    """A logistic regression's weights for `best_features`."""
    others: Sequence[float]
    """With several labels a row, the same for `other_features`. With one, a single number: how much of the
    best label's doubt goes to the other classes, and not to a label that the model lacks."""
    several_labels: bool
    rows: int
    """How many it was fitted on."""
    step: int | None = None
    """That of the weights that it was fitted to."""
    rule: DecisionRule | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Json]) -> Calibration:
        rule = DecisionRule(**stored["rule"]) if stored["rule"] else None
        return dataclasses.replace(cls(**stored), rule=rule)

    def without_rule(self) -> Calibration:
        """For other weights or classes, for which its rule's bound does not hold."""
        return dataclasses.replace(self, rule=None)

    def scores(self, rows: Evidence, xp: Any = np) -> Floats:
        scores = self.unordered(rows, xp)
        return xp.minimum(scores, scores[:, :1])

    def unordered(self, rows: Evidence, xp: Any = np) -> Floats:
        """Near a tie, another label's may exceed the best one's. Sums of scores are taken of these."""
        best = sigmoid(_weighted(self.best, best_features(rows, xp)), xp)
        if self.several_labels:
            others = sigmoid(_weighted(self.others, other_features(rows, xp)), xp)
        else:
            others = self.others[0] * (1 - best) * _shares_of_the_rest(rows.log_p, xp)
        return xp.concatenate([best, others[:, 1:]], axis=1)


def best_features(rows: Evidence, xp: Any = np) -> list[Floats]:
    """Each (rows, 1). The first two add up to the log-odds of the softmax."""
    log_p = xp.maximum(rows.log_p, _LEAST_LOG)
    best, second = log_p[:, :1], log_p[:, 1:2] if log_p.shape[1] > 1 else log_p
    level = xp.maximum(rows.logsumexp, -1e4)
    return [best, -xp.log(1 + _LEAST_REST - xp.exp(best)), level, second, rows.has_own_class]


def other_features(rows: Evidence, xp: Any = np) -> list[Floats]:
    """The first is each label's own, (rows, k). The rest are the row's."""
    best, _, level, *_ = best_features(rows, xp)
    return [xp.maximum(rows.log_p, _LEAST_LOG), best, level]


def _shares_of_the_rest(log_p: Floats, xp: Any = np) -> Floats:
    """Each class's share of the probability that the best one leaves."""
    return xp.exp(log_p) / xp.maximum(1 - xp.exp(log_p[:, :1]), _LEAST_REST)


def sigmoid(x: Floats, xp: Any = np) -> Floats:
    return 1 / (1 + xp.exp(xp.minimum(-x, 80)))


def _weighted(weights: Sequence[float], features: list[Floats]) -> Floats:
    """The first weight is the intercept."""
    return sum((weight * feature for weight, feature in zip(weights[1:], features, strict=True)), weights[0])
