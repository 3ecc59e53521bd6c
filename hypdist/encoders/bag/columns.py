"""Numeric features, sparse or dense, brought to a common scale."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from hypdist.choices import RowKind
from hypdist.cores import on_all_cores
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import Features
from hypdist.data.ragged import Ragged
from hypdist.data.rows import KNOWN_NOTHING, KNOWN_WORDS
from hypdist.encoders.bag import batches
from hypdist.encoders.bag.outliers import Limits
from hypdist.encoders.featurizer import BatchOutline, Featurizer, PortableInput
from hypdist.errors import UsageError

_FEW_ROWS = 20_000
"""With fewer rows, a model fits the noise in its many weak features unless they are played down."""
_FARTHEST = 1e6
"""Where a standardised value is cut off, so that its square fits float32."""


@dataclasses.dataclass(frozen=True)
class Columns(Featurizer):
    """The known features, by their id in the file or their position in a vector.

    Where most rows have most features, each is standardised and rows are dense. Otherwise each is divided
    by its typical size and weighted by its inverse document frequency, or in small data by how much it
    tells of a label; rows are then sparse, with length 1.
    """

    terms: Sequence[int]
    """The features' ids, in ascending order."""
    scale: list[float]
    """What each feature is multiplied by, after any `mean` is subtracted."""
    mean: list[float] | None
    """Each feature's mean, or None if the rows that it makes are sparse."""
    width: int | None
    """The width of the training vectors, if they were dense."""
    span: int | None = None
    """The count of features that sparse training rows declared, in a header or a matrix's shape."""
    id_range: list[int] | None = None
    """The least and the greatest id in training, if there is neither a `width` nor a `span`."""
    names: list[str] | None = None
    """The names of the columns, if they had any."""
    clipped: list[list[float]] | None = None
    """For each feature that had outliers: its id, and the least and the greatest value that it may take."""
    added: list[int] | None = None
    """The positions of the features that an update brought."""

    @property
    def input_width(self) -> int | None:
        return self.span or self.width

    @property
    def takes(self) -> RowKind:
        return "sparse" if self.mean is None else "dense"

    @property
    def column_names(self) -> list[str] | None:
        return self.names

    def summary(self) -> str:
        return f"{len(self.terms):,} features"

    def outlined(self, batch: BatchOutline) -> batches.Packed:
        return batches.Packed.outlined(batch)

    def portable_inputs(self) -> dict[str, PortableInput]:
        if self.takes == "sparse":
            return batches.PORTABLE
        return {"features": PortableInput("float32", ("batch", len(self.terms)))}

    @classmethod
    def fit(cls, corpus: Corpus, max_features: int, stays_sparse: bool = False) -> Columns:
        """Keeps all dense features, or the commonest sparse ones. `stays_sparse` forbids standardising."""
        # For each id, `sums` has the count of its non-zero values, their sum, and the sum of their squares.
        ids, sums = np.empty(0, np.int32), np.empty((3, 0))
        clipped = Limits.of_outliers(corpus, _ids)
        for chunk in corpus.chunks("measuring features"):
            values = clipped.applied(_ids(chunk), chunk.content.values).astype(np.float64)
            ids, slots = np.unique(np.concatenate([ids, _ids(chunk)]), return_inverse=True)
            parts = np.concatenate([sums, np.stack([values != 0, values, values**2])], axis=1)
            sums = np.stack([np.bincount(slots, part, len(ids)) for part in parts])
        if not sums[0].any():
            raise UsageError(f"the rows of {corpus.source} hold no features")
        rows = len(corpus)
        width = len(ids) if corpus.kind == "dense" else None
        span = corpus.declared.width
        id_range = None if width or span else ids[[0, -1]].tolist()
        names = list(corpus.declared.columns) or None
        source = span, id_range, names, clipped.stored()
        kept = np.sort(np.argsort(-sums[0], kind="stable")[: width or max_features])
        counts, totals, squares = sums[:, kept]
        if width or (counts.mean() > rows / 2 and not stays_sparse):
            mean = totals / rows
            variance = squares / rows - mean**2
            varies = variance > 1e-13 * mean**2
            # A feature that is mostly 0, like a pixel at the edge, has a small variance, and standardising
            # alone would magnify its noise. So each gets a part of a row's squared length, which is about 1,
            # in proportion to how often it is not 0. A constant feature gets none.
            parts = varies * counts / max(1, np.sum(varies * counts))
            scale = np.sqrt(parts / np.where(varies, variance, 1))
            return cls(ids[kept].tolist(), scale.tolist(), mean.tolist(), width, *source)
        # `_relevance` holds every pair of an entry and a label of its row, so there must not be too many.
        small = rows < _FEW_ROWS and len(corpus.ids) * corpus.labels.lengths().mean() < 2e7
        weight = _relevance(corpus, ids[kept], counts) if small else 1 + np.log((1 + rows) / (1 + counts))
        scale = weight * np.sqrt(counts / np.where(counts, squares, 1))  # Over the root mean square.
        return cls(ids[kept].tolist(), scale.tolist(), None, None, *source)

    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.array(self.terms), np.array(self.scale), np.array(self.mean or 0)

    @functools.cached_property
    def _limits(self) -> Limits:
        return Limits.restored(self.clipped)

    def familiarity(self, features: Features, rows: np.ndarray) -> np.ndarray:
        if not isinstance(features, batches.Bags):
            return super().familiarity(features, rows)
        return np.where(features.weights.lengths(rows) > 0, KNOWN_WORDS, KNOWN_NOTHING)

    def extended(self, fitted: Columns) -> Columns:
        """With the further sparse features of one that was fitted to new rows."""
        old, new = (dict(zip(one.terms, one.scale, strict=True)) for one in (self, fitted))
        # The two fits' scales are not comparable. Their median ratio on shared features converts the new.
        factor = np.median([old[term] / new[term] for term in old.keys() & new.keys() if new[term]] or [1])
        terms = sorted(old.keys() | new.keys())
        new_limits = [limits for limits in fitted.clipped or [] if limits[0] not in old]
        return dataclasses.replace(
            self,
            terms=terms,
            scale=[old[term] if term in old else float(factor * new[term]) for term in terms],
            span=self.span and max(self.span, fitted.span or 0),
            id_range=self.id_range and [min(self.id_range[0], terms[0]), max(self.id_range[1], terms[-1])],
            clipped=sorted([*(self.clipped or []), *new_limits]) or None,
            added=[position for position, term in enumerate(terms) if term not in old],
        )

    def _ids_as_trained(self, chunk: Corpus) -> np.ndarray:
        """The chunk's feature ids, numbered as in training. Rows that seem to differ in that are refused.

        scikit-learn loads a LIBSVM file whose ids start at 1 into columns that start at 0, so a file and a
        matrix of the same rows may be off by one.
        """
        ids, expected = _ids(chunk), self.input_width
        found = int(chunk.content.starts[1]) if chunk.kind == "dense" else chunk.declared.width
        if chunk.declared.numbered or found is None:  # The ids are written out, and are never shifted.
            if not found and len(ids) and ids.max() == expected and ids.min() > 0:
                raise UsageError(
                    f"{chunk.source} has the feature id {expected}, and this model's {expected} features "
                    "count from 0; if the file counts from 1, save it counting from 0"
                )
            return ids
        # The ids are the positions of `found` columns.
        low, high = self.id_range or (self.terms[0], self.terms[-1])
        if not expected and low > 0 and found == high:  # Training counted from 1, so column 0 is id 1.
            return ids + 1
        if self.id_range and (found != high + 1 or (low > 0 and chunk.content.values[ids == 0].any())):
            raise UsageError(
                f"{chunk.source} has {found} features a row, and this model's ids go from {low} to {high}; "
                f"give it {high + 1} columns, so that column i is id i. In scikit-learn that is "
                f"load_svmlight_file(file, n_features={high + 1}, zero_based=True)"
            )
        if expected and found != expected:
            raise UsageError(f"{chunk.source} has {found} features a row, and this model takes {expected}")
        return ids

    def encode_cached(self, cache: Cache, corpus: Corpus) -> Iterator[tuple[Ragged, np.ndarray]]:
        return on_all_cores(self.encode, cache.turns(corpus.chunks("making features")))

    def encode(self, chunk: Corpus) -> tuple[Ragged, np.ndarray]:
        """As `Vocabulary.encode`. Dense rows need no ids."""
        if chunk.kind == "text":
            raise UsageError(f"{chunk.source} holds texts, and this model takes numeric features")
        terms, scale, mean = self._arrays
        given, owners = self._ids_as_trained(chunk), np.repeat(np.arange(len(chunk)), chunk.content.lengths())
        ids = np.minimum(np.searchsorted(terms, given), len(terms) - 1)
        known = (terms[ids] == given) & (chunk.content.values != 0)
        ids, owners, values = ids[known], owners[known], chunk.content.values[known]
        values = self._limits.applied(given[known], values)
        if self.takes == "dense":
            matrix = np.bincount(owners * len(terms) + ids, values, len(chunk) * len(terms))
            matrix = (matrix.reshape(len(chunk), -1) - mean) * scale
            matrix = matrix.clip(-_FARTHEST, _FARTHEST).astype(np.float32)
            return Ragged.from_lengths(matrix.ravel(), [len(terms)] * len(chunk)), np.empty(0, np.int32)
        weights = Ragged.from_lengths(values * scale[ids], np.bincount(owners, minlength=len(chunk)))
        return weights.normalized(), ids.astype(np.int32)


def _relevance(corpus: Corpus, terms: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How much each feature tells of a label: √(G / (n + 5)), where n rows have the feature.

    G is the log-likelihood ratio for the label that the feature favours most. It is a ln(a/e) − (a − e),
    where a rows have both the feature and the label, and e rows would by chance.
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
