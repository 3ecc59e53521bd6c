"""Initialises each new class in the head to the mean direction of the encoder's outputs for its examples."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from hypdist.data.batches import Dataset
from hypdist.data.features import unit_rows
from hypdist.encoders.spec import Fitted, Matrix
from hypdist.model.module import Model
from hypdist.model.placing import put_classes
from hypdist.sharding.layout import round_up

_ROWS_AT_A_TIME, _CLASSES_AT_A_TIME = 2**15, 2**14


def members_of(data: Dataset, classes: int, without: np.ndarray) -> scipy.sparse.csr_array:
    """A (classes, training rows) matrix, 1 where the row has the class. The rows in `without` are all 0."""
    rows = np.repeat(np.arange(len(data.labels), dtype=np.int32), data.labels.lengths())
    kept = ~np.isin(rows, without)
    marks = np.ones(kept.sum(), np.float32), (data.class_ids[data.labels.values[kept]], rows[kept])
    return scipy.sparse.csr_array(marks, shape=(classes, len(data.labels)))


def point_at_their_rows(
    model: Model, members: Matrix, is_new: np.ndarray, fitted: Fitted, devices: int
) -> None:
    """Points each new class's row of the head along the mean direction of its training rows' outputs.

    `members` is from `members_of`. It takes a block of classes at a time, so the host never holds the head.
    """
    spec = model.spec.head
    classes = np.flatnonzero(is_new & (np.diff(members.indptr) > 0))
    size = round_up(min(len(is_new), _CLASSES_AT_A_TIME), devices)
    length = spec.init_scale * spec.row_length(fitted.radius * spec.input_scale)
    for first in range(0, len(classes), size):
        chosen = classes[first : first + size]
        block, sums = members[chosen], np.zeros((size, spec.dim), np.float32)
        used = np.unique(block.indices)
        for rows in np.array_split(used, 1 + len(used) // _ROWS_AT_A_TIME):
            sums[: len(chosen)] += block[:, rows] @ unit_rows(fitted.embed(rows))
        ids = np.full(size, -1, np.int32)
        ids[: len(chosen)] = chosen
        ids[~sums.any(axis=1)] = -1  # Rows without features point nowhere.
        put_classes(
            model.head,
            ids,
            spec.rows_pointing_at(model.head, jnp.asarray(length * unit_rows(sums)), model.c()),
        )
