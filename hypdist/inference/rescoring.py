"""Scoring a row's best classes again, with the model's `ClassTerms`. It needs only NumPy.

Each of the head's `RESCORED` best classes gets a bonus on its logit. That is a weighted sum of two signals:
the cosine between the row's sparse features and the class's centroid, and the class's size. A row's least
bonus is 0, so those classes stay ahead of the rest, and a ranking's start does not depend on its depth.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hypdist.data.ragged import Ragged
from hypdist.inference.answers import Ranked
from hypdist.model.scores import Floats

RESCORED = 16
"""Stored runs rely on this number."""


@dataclasses.dataclass(frozen=True)
class Rescorer:
    read: Callable[[np.ndarray], Sequence[np.ndarray]]
    """As `ClassTerms.read`."""
    factors: np.ndarray
    """The weights of the two signals."""
    features: int
    """How many features the model knows."""

    @classmethod
    def of_arrays(cls, table: Sequence[np.ndarray], factors: np.ndarray, features: int) -> Rescorer:
        """For a table that the host has whole: its ids, weights and sizes."""
        return cls(lambda classes: [array[classes] for array in table], factors, features)

    def signals(self, bags: Ragged, ids: np.ndarray, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """For these rows and their `classes`, (rows, k): the cosines and the sizes, as (rows, k, 2).

        `ids[i]` is the feature whose weight is `bags.values[i]`. Padding gets those of the row's first class.
        """
        terms, weights, sizes = self.read(np.maximum(np.where(classes < 0, classes[:, :1], classes), 0))
        cosines, dense = np.empty(classes.shape, np.float32), np.zeros(self.features, np.float32)
        for at, row in enumerate(rows.tolist()):
            entries = slice(bags.starts[row], bags.starts[row + 1])
            np.add.at(dense, ids[entries], bags.values[entries])
            np.vecdot(dense.take(terms[at]), weights[at], out=cosines[at])
            dense[ids[entries]] = 0
        return np.stack([cosines, sizes], axis=-1)

    def __call__(
        self, ranked: Ranked, sharpness: float, bags: Ragged, ids: np.ndarray, rows: np.ndarray
    ) -> Ranked:
        """The ranking with the bonuses. It must have `RESCORED` classes a row, or all that there are."""
        signals = self.signals(bags, ids, rows, ranked.ids[:, :RESCORED])
        bonuses = np.zeros_like(ranked.log_p)
        bonuses[:, :RESCORED] = np.sum(signals * (float(sharpness) * self.factors), axis=-1)
        with np.errstate(invalid="ignore"):  # Scores that are not finite are reported with the answers.
            log_p, growth = raised(ranked.log_p, bonuses)
            log_p = np.minimum(log_p - growth, 0)
        order = np.argsort(-log_p, axis=1, kind="stable")
        return ranked._replace(
            log_p=np.take_along_axis(log_p, order, axis=1),
            ids=np.take_along_axis(ranked.ids, order, axis=1),
            logsumexp=ranked.logsumexp + growth,
        )


def raised(log_p: Floats, bonuses: Floats, xp: Any = np) -> tuple[Floats, Floats]:
    """`log_p` with the first `RESCORED` bonuses, less a row's least; and the logsumexp's growth.

    Their difference is the new log-probabilities. Both arguments are (rows, k). `xp` is NumPy or jax.numpy.
    """
    is_rescored = (np.arange(log_p.shape[1]) < RESCORED).astype(np.float32)[None]
    new = log_p + (bonuses - xp.min(bonuses[:, :RESCORED], axis=1, keepdims=True)) * is_rescored
    # The total probability grows from 1 by Σ (exp(new) − exp(old)). `peak` keeps that from overflowing.
    peak = xp.maximum(xp.max(new, axis=1, keepdims=True), 0.0)
    gained = xp.sum(xp.exp(new - peak) - xp.exp(log_p - peak), axis=1, keepdims=True)
    return new, peak + xp.log(xp.exp(-peak) + gained)
