"""Retrieval and verification among a file's own rows, whose classes training need not have seen."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import scipy.sparse

from hypdist.choices import FALSE_ACCEPTS, RANKS
from hypdist.data.batches import Dataset
from hypdist.data.corpus import Names
from hypdist.errors import UsageError
from hypdist.heads.euclidean import EuclideanHead
from hypdist.inference.embedding import embedded
from hypdist.inference.ranker import Ranker
from hypdist.terminal import progress, warn

_BLOCK = 2**22
"""How many distances are held at a time."""


def evaluate(
    ranker: Ranker, datasets: Iterable[Dataset], far: Sequence[float] = FALSE_ACCEPTS
) -> dict[str, float]:
    if wrong := [rate for rate in far if not 0 < rate < 1]:
        raise UsageError(f"far must be above 0 and below 1, not {wrong[0]}")
    names, unlabelled = Names(), 0
    vectors: list[np.ndarray] = []
    labels: list[list[int]] = []
    for dataset in map(Dataset.labelled, datasets):
        vectors += embedded(ranker, dataset, tangent=True)
        # Each data set numbers its labels in its own way, so `names` numbers them anew for all.
        for row in np.split(dataset.labels.values, dataset.labels.starts[1:-1]):
            if len(row):  # A row with no label was not embedded.
                labels.append(names(dataset.names[index] for index in row))
        unlabelled += dataset.unlabelled
    if not labels:
        raise UsageError("no row to evaluate on has a label")
    starts = np.cumsum([0, *map(len, labels)])
    has_label = scipy.sparse.csr_array((np.ones(starts[-1], bool), np.concatenate(labels), starts))
    c = 0 if isinstance(ranker.model.head, EuclideanHead) else float(np.asarray(ranker.model.c()))
    return Gallery(np.concatenate(vectors).astype(np.float64), has_label, c).scores(far) | {
        "examples": len(labels),
        "unlabelled": unlabelled,
        "classes": len(names.labels),
        "trained_classes": int(np.sum(ranker.record.classes.ids(names.labels) >= 0)),
    }


@dataclasses.dataclass(frozen=True)
class Gallery:
    """Embedded rows, each of which is compared with all the others.

    Two rows are mates if they share a label, and otherwise strangers.
    """

    vectors: np.ndarray
    """Tangent at the origin."""
    marks: scipy.sparse.csr_array
    """(rows, labels): whether the row has the label."""
    c: float
    """The curvature is −c, so this is 0 for a flat space."""

    @functools.cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices, such that `left @ right.T` grows with the distance d between each two rows.

        It is d² in a flat space, and otherwise cosh(√c · d).
        """
        v = self.vectors
        length = np.linalg.norm(v, axis=1, keepdims=True)
        if not self.c:
            ones = np.ones_like(length)
            return np.hstack([length**2, ones, v]), np.hstack([ones, length**2, -2 * v])
        radius = self.c**0.5 * length
        time, space = np.cosh(radius), np.sinh(radius) * v / np.maximum(length, 1e-30)
        return np.hstack([time, space]), np.hstack([time, -space])

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For some rows at a time: how far the others are, who their mates are, and which come after them."""
        (left, right), count = self._factors, len(self.vectors)
        size, members = max(1, _BLOCK // count), self.marks.T.tocsr()
        with progress(count) as report:
            for start in range(0, count, size):
                rows = np.arange(start, min(start + size, count))
                # Subtract cosh(0) = 1 before rounding, so that float32 still tells small distances apart.
                apart = (left[rows] @ right.T - (1 if self.c else 0)).astype(np.float32)
                mates = (self.marks[rows] @ members).toarray()
                apart[rows - start, rows] = np.inf
                yield apart, mates, np.arange(count) > rows[:, None]
                report(start, f"comparing: {start:,} of {count:,} rows")

    def scores(self, far: Sequence[float]) -> dict[str, float]:
        """recall@k, and the true accept rate (tar) at each false accept rate in `far`.

        They are exact, over all pairs, and a tie counts against the model. A first pass ranks each row's
        nearest mate, and keeps the distances of the nearest strangers, which give a limit for each rate. A
        second pass counts the mates within each limit.
        """
        count = len(self.vectors)
        # A rate's limit is that quantile of the distances between strangers, of which there are fewer than
        # count² / 2. So only the smallest `needed` matter. `nearest` keeps them, and none beyond `cutoff`.
        needed = int(max(far, default=0) * count**2 / 2) + 1
        nearest, cutoff = np.empty(0, np.float32), np.inf
        mate_pairs, strangers = 0, 0
        ranks = []
        for apart, mates, later in self._blocks():
            nearest_mate = np.where(mates, apart, np.inf).min(axis=1, keepdims=True)
            has_mate = np.isfinite(nearest_mate[:, 0])
            ranks.append(np.sum((apart <= nearest_mate) & ~mates, axis=1)[has_mate])
            mate_pairs += int(np.sum(mates & later))
            strangers += int(np.sum(later & ~mates))
            nearest = np.append(nearest, apart[later & ~mates & (apart <= cutoff)])
            if len(nearest) > 2 * needed:
                nearest = np.partition(nearest, needed)[: needed + 1]
                cutoff = nearest[-1]
        if not (mate_pairs and strangers):
            raise UsageError("an open set needs two rows that share a label, and two that do not")
        nearest.sort()
        if few := [rate for rate in far if rate * strangers < 1]:
            warn(f"{strangers:,} pairs of strangers are too few for a false-accept rate of {max(few):g}")
        limits = {rate: nearest[int(rate * strangers)] for rate in far if rate not in few}
        accepted = np.zeros(len(limits))
        for apart, mates, later in self._blocks() if limits else ():
            accepted += np.sum(apart[mates & later, None] < [*limits.values()], axis=0)
        rank = np.concatenate(ranks)
        return (
            {f"recall@{k}": float(np.mean(rank < k)) for k in RANKS}
            | {f"tar@{rate:g}": float(n / mate_pairs) for rate, n in zip(limits, accepted, strict=True)}
            | {"queries": len(rank)}
        )
