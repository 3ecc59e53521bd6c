"""Turns each example's k highest logits into the scores that a prediction reports. A row is an example.

`xp` is NumPy or jax.numpy, so that prediction with JAX, prediction without it (hypdist.inference.shortcut)
and exported programs share this code. A label's score is the same for any k ≥ 2, and the scores keep the
order of the logits.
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
"""A floor for log-probabilities, which keeps that of an excluded class finite."""


class Evidence(NamedTuple):
    """A summary of each row's logits, from which a `ScoreMap` computes the row's scores."""

    log_p: Floats
    """(rows, k): the k highest entries of log_softmax(`ScoreMap.sharpness` · logits), in descending order."""
    logsumexp: Floats
    """(rows, 1), of those scaled logits."""
    has_own_class: Floats
    """(rows, 1): 1 if --exclude-own-class left out a class with the same text as the row. Such a row is
    itself a class, an inner node of the hierarchy, and is often harder."""


class ScoreMap(Protocol):
    """A way to score. The caller multiplies the logits by `sharpness` before it computes the `Evidence`."""

    @property
    def sharpness(self) -> float: ...

    def scores(self, rows: Evidence, xp: Any = np) -> Floats: ...


class Softmax:
    """The softmax loss's own probabilities."""

    sharpness = 1.0

    def scores(self, rows: Evidence, xp: Any = np) -> Floats:
        return xp.exp(rows.log_p)


def unlikely(classes: int) -> float:
    """The binary loss's bias, with which a logit of 0 has a probability of about 1 / classes."""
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
    """The lowest score that is accepted."""
    target_precision: float
    """The share of accepted answers that should be right. The threshold was chosen to reach it."""
    back_off: bool = False
    """Whether an ancestor in the hierarchy answers where no class is sure enough."""
    accepts_unknown_words: bool = False
    """Whether to accept answers for a text in which the model knows no word, only character n-grams."""


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A `ScoreMap` fitted to labelled rows, so that each score is the probability that its label is right.

    docs/decisions.md has the formulas.
    """

    sharpness: float
    """The inverse of the temperature."""
    best: Sequence[float]
    """Scores the top label: a logistic regression's intercept, then its weights for `best_features`."""
    others: Sequence[float]
    """Scores the other labels. With `several_labels`, it is like `best`, for `other_features`. Otherwise it
    holds one number: when the top label is wrong, the probability that the right one is another of the
    model's classes, and not a label that the model lacks."""
    several_labels: bool
    """Whether a row may have more than one right label."""
    rows: int
    """How many rows it was fitted on."""
    step: int | None = None
    """The training step of the weights that it was fitted to."""
    rule: DecisionRule | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Json]) -> Calibration:
        rule = DecisionRule(**stored["rule"]) if stored["rule"] else None
        return dataclasses.replace(cls(**stored), rule=rule)

    def without_rule(self) -> Calibration:
        """Drops the decision rule, whose target precision is not assured once weights or classes change."""
        return dataclasses.replace(self, rule=None)

    def scores(self, rows: Evidence, xp: Any = np) -> Floats:
        scores = self.unordered(rows, xp)
        return xp.minimum(scores, scores[:, :1])

    def unordered(self, rows: Evidence, xp: Any = np) -> Floats:
        """The scores before they are capped at the best label's, which another may exceed near a tie.

        Use these to add scores up, as for an ancestor in the hierarchy.
        """
        best = sigmoid(_weighted(self.best, best_features(rows, xp)), xp)
        if self.several_labels:
            others = sigmoid(_weighted(self.others, other_features(rows, xp)), xp)
        else:
            others = self.others[0] * (1 - best) * _shares_of_the_rest(rows.log_p, xp)
        return xp.concatenate([best, others[:, 1:]], axis=1)


def best_features(rows: Evidence, xp: Any = np) -> list[Floats]:
    """The inputs of the regression that scores the best label, each (rows, 1).

    With p₁ ≥ p₂ the two highest probabilities, they are log p₁, −log(1 − p₁), the logsumexp, log p₂ and
    `has_own_class`, each kept finite. The first two add up to the best label's log-odds.
    """
    log_p = xp.maximum(rows.log_p, _LEAST_LOG)
    best = log_p[:, :1]
    second = log_p[:, 1:2] if log_p.shape[1] > 1 else log_p
    logsumexp = xp.maximum(rows.logsumexp, -1e4)
    return [best, -xp.log(1 + _LEAST_REST - xp.exp(best)), logsumexp, second, rows.has_own_class]


def other_features(rows: Evidence, xp: Any = np) -> list[Floats]:
    """The inputs of the other labels' regression: each one's log p, (rows, k), log p₁ and the logsumexp."""
    best, _, logsumexp, *_ = best_features(rows, xp)
    return [xp.maximum(rows.log_p, _LEAST_LOG), best, logsumexp]


def _shares_of_the_rest(log_p: Floats, xp: Any = np) -> Floats:
    """Each class's share of the probability that the best one leaves."""
    return xp.exp(log_p) / xp.maximum(1 - xp.exp(log_p[:, :1]), _LEAST_REST)


def sigmoid(x: Floats, xp: Any = np) -> Floats:
    return 1 / (1 + xp.exp(xp.minimum(-x, 80)))  # The cap keeps exp from overflowing float32.


def _weighted(weights: Sequence[float], features: list[Floats]) -> Floats:
    """A regression's log-odds: the intercept `weights[0]`, plus the weighted sum of the features."""
    terms = (weight * feature for weight, feature in zip(weights[1:], features, strict=True))
    return sum(terms, start=weights[0])
