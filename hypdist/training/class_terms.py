"""Filling a model's `ClassTerms` from the training rows, and fitting their factors on other rows."""

from __future__ import annotations

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.special

from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.features import power_of_two
from hypdist.data.ragged import Ragged
from hypdist.encoders.bag.batches import Bags
from hypdist.encoders.bag.first_weights import matrix_of
from hypdist.encoders.spec import Matrix
from hypdist.inference.metrics import hits_of
from hypdist.inference.ranker import Ranker
from hypdist.inference.rescoring import RESCORED
from hypdist.model.class_terms import ClassTerms, table_rows
from hypdist.model.placing import put_classes
from hypdist.runs.record import Record
from hypdist.sharding.layout import round_up
from hypdist.training.first_classes import members_of

_TEXTS_WORTH = 2
"""How many rows a class's text counts for in its centroid."""
_SHARE_POWER = 0.25
"""A feature's weight is multiplied by this power of the class's share of that feature, which plays down
the features that many classes have."""
_CLASSES_AT_A_TIME = 2**14
_ENTRIES_AT_A_TIME = 2**24
_BOUNDS = [(0.05, None), (0, None), (-1, 1)]
"""On the weights of the head's logit, of the cosine and of the size. The head learns to favour a class by
about ln(its rows), and −1 takes all of that back. A fit would go further where every class was given the
same number of rows, as a class is then small just because a row of it was set aside.
"""


def fill(
    table: ClassTerms, record: Record, data: Dataset, texts: Dataset | None, without: np.ndarray
) -> None:
    """Sets each class's terms from its rows, but for those in `without`, and from its text.

    An update has only some of a class's rows, so it mixes their centroid with the one that the table has.
    The work goes by blocks of classes, so the host never holds the table.
    """
    classes, earlier = record.classes, record.spec.data.earlier_classes
    assert isinstance(data.features, Bags) and classes.counts is not None
    members, features = members_of(data, len(classes), without), table.num_features
    counts = np.diff(members.indptr)
    changed = np.flatnonzero((counts > 0) | (np.arange(len(classes)) >= earlier))
    size = round_up(min(power_of_two(len(changed)), _CLASSES_AT_A_TIME), table.layout().class_shards)
    parts = [(members, data.features)]  # Each is a matrix of classes × rows, and those rows' features.
    if texts is not None:
        assert isinstance(texts.features, Bags)
        parts.append(
            (
                _TEXTS_WORTH * scipy.sparse.eye_array(len(classes), dtype=np.float32, format="csr"),
                texts.features,
            )
        )
    totals = np.sum([_totals(*part, features) for part in parts], axis=0)
    for block in np.split(changed, range(size, len(changed), size)):
        sums: Matrix = sum(_sums(matrix[block], bags, features) for matrix, bags in parts)
        sums.data *= (np.abs(sums.data) / totals[sums.indices]) ** _SHARE_POWER
        if earlier:
            sums = _with_earlier_rows(sums, table, block, counts, classes)
        sums.sort_indices()  # Ties between weights go to the lower feature.
        seen = np.resize((classes.counts if earlier else counts)[block], size)
        rows = table_rows(Ragged(sums.data, sums.indptr), sums.indices, seen, table.width)
        put_classes(table, np.pad(block, (0, size - len(block)), constant_values=-1), rows)


def _sums(members: scipy.sparse.csr_array, bags: Bags, features: int) -> scipy.sparse.csr_array:
    """Classes × features: the sum of each class's rows."""
    return sum(members[:, rows] @ matrix_of(bags, rows, features) for rows in _used_rows(members, bags))


def _totals(members: scipy.sparse.csr_array, bags: Bags, features: int) -> np.ndarray:
    """Each feature's absolute weights, summed over all classes' rows."""
    uses = members.sum(axis=0)
    return np.sum(
        [uses[rows] @ abs(matrix_of(bags, rows, features)) for rows in _used_rows(members, bags)], axis=0
    )


def _used_rows(members: scipy.sparse.csr_array, bags: Bags) -> list[np.ndarray]:
    """The rows that these classes have, in groups whose features fit in memory."""
    used = np.unique(members.indices)
    return np.array_split(used, 1 + bags.weights.lengths(used).sum() // _ENTRIES_AT_A_TIME)


def _with_earlier_rows(
    sums: scipy.sparse.csr_array, table: ClassTerms, block: np.ndarray, counts: np.ndarray, classes: Classes
) -> scipy.sparse.csr_array:
    """The directions of these sums and of the stored centroids, each weighted by √(its count of rows).

    That is the length of a sum of unrelated rows. A corrected row then weighs as much in its new class as it
    still does in its old one, and the head decides between them.
    """
    assert classes.counts is not None
    ids, weights, _ = table.read(block)
    weights = weights * np.sqrt(classes.counts - counts)[block, None]
    starts = table.width * np.arange(len(block) + 1)
    stored = scipy.sparse.csr_array((weights.ravel(), ids.ravel().copy(), starts), shape=sums.shape)
    lengths = np.sqrt(np.maximum((sums * sums).sum(axis=1), 1e-24))
    return stored + scipy.sparse.diags_array(np.sqrt(np.maximum(counts[block], 1)) / lengths) @ sums


def best_factors(ranker: Ranker, rows: Dataset) -> np.ndarray:
    """The factors that best explain these rows' labels. The ranker's own must be 0."""
    rescorer, bags = ranker.snapshot.rescorer, rows.features
    assert rescorer is not None and not rescorer.factors.any() and isinstance(bags, Bags)
    parts = []
    for some, ranked in ranker.rank(rows, RESCORED, sharpness=1, prepared=False):
        signals = rescorer.signals(bags.weights, bags.ids, some, ranked.ids)
        log_p = np.where(ranked.ids >= 0, ranked.log_p, -1e4)
        parts.append((log_p, signals, hits_of(rows, some, ranked.ids)))
    return fitted_factors(*map(np.concatenate, zip(*parts, strict=True)))


def fitted_factors(log_p: np.ndarray, signals: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """w / s, for the most probable softmax of s · log_p + signals · w over each row's ranked classes.

    `hits` marks the rows' labels. The head may be too sure of itself or too little, which `s` takes up. A
    normal prior keeps `s` near 1 and `w` near 0 where the rows are few.
    """
    is_usable = hits.any(axis=1) & np.isfinite(log_p).all(axis=1)
    if not is_usable.any():
        return np.zeros(signals.shape[-1], np.float32)
    log_p, signals, hits = log_p[is_usable], signals[is_usable], hits[is_usable]
    spreads = np.array([max(signals[..., 0].var(axis=1).mean() ** 0.5, 1e-3), 1])  # The prior's units.
    inputs = np.dstack([log_p, signals / spreads]).astype(np.float64)
    targets, prior = hits / hits.sum(axis=1, keepdims=True), np.array([1.0, 0, 0])

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        found, offsets = scipy.special.log_softmax(inputs @ weights, axis=1), weights - prior
        slopes = np.einsum("rk,rkw->w", np.exp(found) - targets, inputs)
        return offsets @ offsets / 2 - np.sum(targets * found), slopes + offsets

    s, *w = scipy.optimize.minimize(cost, prior, jac=True, bounds=_BOUNDS, options={"ftol": 1e-14}).x
    # More digits would only vary with the mesh.
    return np.array([f"{factor:.2g}" for factor in np.round(w / spreads / s, 2)], np.float32)
