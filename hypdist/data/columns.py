"""Numeric features, sparse or dense, brought to a common scale."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from hypdist.cores import on_all_cores
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.ragged import Ragged
from hypdist.errors import UsageError
from hypdist.parts import SMALL


@dataclasses.dataclass(frozen=True)
class Columns:
    """The known features, by their id in the file or their position in a vector.

    Where most rows have most features, each is standardised and rows are dense. Otherwise each is divided
    by its typical size and weighted by its inverse document frequency, or in small data by how much it
    tells of a label; rows are then sparse, with length 1.
    """

    terms: Sequence[int]
    scale: list[float]
    mean: list[float] | None
    width: int | None
    """Of the training vectors, if they were dense."""

    @property
    def centred(self) -> bool:
        return self.mean is not None

    @classmethod
    def fit(cls, corpus: Corpus, max_features: int) -> Columns:
        ids, sums = np.empty(0, np.int32), np.empty((3, 0))
        for chunk in corpus.chunks("measuring features"):
            values = chunk.content.values.astype(np.float64)
            ids, slots = np.unique(np.concatenate([ids, _ids(chunk)]), return_inverse=True)
            parts = np.concatenate([sums, np.stack([values != 0, values, values**2])], axis=1)
            sums = np.stack([np.bincount(slots, part, len(ids)) for part in parts])
        if not sums[0].any():
            raise UsageError(f"the rows of {corpus.source} hold no features")
        rows, width = len(corpus), len(ids) if corpus.kind == "dense" else None
        kept = np.sort(np.argsort(-sums[0], kind="stable")[: width or max_features])
        counts, totals, squares = sums[:, kept]
        if width or counts.mean() > rows / 2:
            mean = totals / rows
            variance = squares / rows - mean**2
            varies = variance > 1e-13 * mean**2
            scale = varies / np.sqrt(np.where(varies, variance, 1) * len(kept))
            return cls(ids[kept].tolist(), scale.tolist(), mean.tolist(), width)
        small = rows < SMALL and len(corpus.ids) * corpus.labels.lengths().mean() < 2e7
        weight = _relevance(corpus, ids[kept], counts) if small else 1 + np.log((1 + rows) / (1 + counts))
        return cls(
            ids[kept].tolist(), (weight * np.sqrt(counts / np.where(counts, squares, 1))).tolist(), None, None
        )

    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.array(self.terms), np.array(self.scale), np.array(self.mean or 0)

    def encode_cached(self, cache: Cache, corpus: Corpus) -> Iterator[tuple[Ragged, np.ndarray]]:
        return on_all_cores(self.encode, corpus.chunks("making features"))

    def encode(self, chunk: Corpus) -> tuple[Ragged, np.ndarray]:
        """As `Vocabulary.encode`. Dense rows need no ids."""
        if chunk.kind == "text":
            raise UsageError(f"{chunk.source} holds texts, and this model takes numeric features")
        if chunk.kind == "dense" and self.width not in (None, found := chunk.content.starts[1]):
            raise UsageError(f"{chunk.source} has {found} features a row, and this model takes {self.width}")
        terms, scale, mean = self._arrays
        given, owners = _ids(chunk), np.repeat(np.arange(len(chunk)), chunk.content.lengths())
        ids = np.minimum(np.searchsorted(terms, given), len(terms) - 1)
        known = (terms[ids] == given) & (chunk.content.values != 0)
        ids, owners, values = ids[known], owners[known], chunk.content.values[known]
        if self.centred:
            matrix = np.bincount(owners * len(terms) + ids, values, len(chunk) * len(terms))
            matrix = ((matrix.reshape(len(chunk), -1) - mean) * scale).astype(np.float32)
            return Ragged.from_lengths(matrix.ravel(), [len(terms)] * len(chunk)), np.empty(0, np.int32)
        weights = Ragged.from_lengths(values * scale[ids], np.bincount(owners, minlength=len(chunk)))
        return weights.normalized(), ids.astype(np.int32)


def _relevance(corpus: Corpus, terms: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each feature, √(G / (rows with it + 5)), with G the most evidence that it favours one label.

    G = a ln(a/e) − (a − e), for a rows with both where chance would give e.
    """
    present = np.isin(corpus.ids, terms) & (corpus.content.values != 0)
    rows = np.repeat(np.arange(len(corpus)), corpus.content.lengths())[present]
    owners, entries = corpus.labels.entries(rows)
    _, labels, frequency = np.unique(corpus.labels.values, return_inverse=True, return_counts=True)
    features = np.searchsorted(terms, corpus.ids[present])[owners]
    pairs, both = np.unique(features * len(frequency) + labels[entries], return_counts=True)
    features, labels = np.divmod(pairs, max(1, len(frequency)))
    chance = np.minimum(counts[features] * frequency[labels] / len(corpus), both)
    evidence = np.full(len(terms), 0.01)
    np.maximum.at(evidence, features, both * np.log(both / chance) - (both - chance))
    return np.sqrt(evidence / (counts + 5))


def _ids(chunk: Corpus) -> np.ndarray:
    return chunk.ids if chunk.kind == "sparse" else np.tile(np.arange(chunk.content.starts[1]), len(chunk))
