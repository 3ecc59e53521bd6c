"""Clipping values that lie far from a feature's others, such as −9999 written for a missing value.

A scale that was fitted to them would shrink the feature's other values to nearly nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hypdist.data.corpus import Corpus

_SAMPLE = 2**20
"""How many values show what is usual."""


class Limits(NamedTuple):
    """The least and the greatest value of some features, by their ids in ascending order."""

    ids: np.ndarray
    least: np.ndarray
    greatest: np.ndarray

    @classmethod
    def of_outliers(cls, corpus: Corpus, ids_of: Callable[[Corpus], np.ndarray]) -> Limits:
        """Limits for the features that have outliers, at 1.5 times the reach of their other values.

        Distances are from a feature's centre: its median if rows are dense, and otherwise 0. What is usual
        is measured on a sample, and all rows are then searched for outliers.
        """
        ids, values = _sample(corpus, ids_of)
        if not len(ids):
            return cls.restored(None)
        features, groups = np.unique(ids, return_inverse=True)
        if corpus.kind == "dense":
            (centres,) = _quantiles(groups, values, [0.5])
        else:
            centres = np.zeros(len(features))
        distances = np.abs(values - centres[groups])
        groups, distances = groups[distances > 0], distances[distances > 0]
        varying, groups, counts = np.unique(groups, return_inverse=True, return_counts=True)
        if not len(varying):
            return cls.restored(None)
        median, high = _quantiles(groups, distances, [0.5, 0.9])
        # A value beyond `far` is an outlier. The bound from the median still works if over a tenth of the
        # values are outliers. Fewer than 10 values say little about the tail, so they get only that bound.
        far = np.where(counts < 10, 1000 * median, np.minimum(1000 * median, 30 * high))
        reach = np.zeros(len(varying))
        np.maximum.at(reach, groups, np.where(distances <= far[groups], 1.5 * distances, 0))

        features, centres = features[varying], centres[varying]
        has_outliers, usual = np.zeros(len(features), bool), cls(features, centres - far, centres + far)
        for chunk in corpus.chunks("looking for outliers"):
            ids, values = ids_of(chunk), chunk.content.values
            has_outliers[np.searchsorted(features, ids[usual.applied(ids, values) != values])] = True
        return cls(features[has_outliers], (centres - reach)[has_outliers], (centres + reach)[has_outliers])

    @classmethod
    def restored(cls, stored: list[list[float]] | None) -> Limits:
        return cls(*np.array(stored or [], np.float64).reshape(-1, 3).T)

    def stored(self) -> list[list[float]] | None:
        return [[int(one), float(least), float(most)] for one, least, most in zip(*self, strict=True)] or None

    def applied(self, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The values of these features, within their limits."""
        if not len(self.ids):
            return values
        at = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        return np.where(self.ids[at] == ids, values.clip(self.least[at], self.greatest[at]), values)


def _sample(corpus: Corpus, ids_of: Callable[[Corpus], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the values in some evenly spaced rows."""
    step, ids, values = 1 + len(corpus.content.values) // _SAMPLE, [], []
    for chunk in corpus.chunks("sampling features"):
        _, entries = chunk.content.entries(np.arange(0, len(chunk), step))
        ids.append(ids_of(chunk)[entries])
        values.append(chunk.content.values[entries].astype(np.float64))
    return np.concatenate(ids), np.concatenate(values)


def _quantiles(groups: np.ndarray, values: np.ndarray, shares: list[float]) -> list[np.ndarray]:
    """Of each group's values, rounding down. The groups are numbered from 0, and none is empty."""
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    return [ordered[np.cumsum(counts) - counts + ((counts - 1) * share).astype(int)] for share in shares]
