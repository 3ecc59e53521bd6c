"""Checking class ids, and bringing them into the one form that the kernels take."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError

IGNORED = -1
"""The id that means no label. It also pads a row's list of labels."""


def checked_labels(labels: ArrayLike, shape: tuple[int, ...], num_classes: int) -> Array:
    """Converts labels to class ids of `shape`, or with one more axis for several labels a row.

    Labels of shape (*shape, num_classes) that are all 0 or 1 are read as a label matrix, since nobody would
    list the ids 0 and 1 over and over. The range of the ids is checked unless they are traced.
    """
    matrix_shape = (*shape, num_classes)
    # Only a SciPy sparse matrix has `tocsr`.
    if hasattr(labels, "tocsr") and labels.shape == matrix_shape:  # type: ignore[union-attr]
        marks = (labels != 0).tocsr()  # type: ignore[union-attr]
        labels = _padded(marks.indices, np.diff(marks.indptr))
    traced = isinstance(labels, jax.core.Tracer)
    if not isinstance(labels, Array):
        labels = np.asarray(labels)
    if labels.shape == matrix_shape and num_classes > 1:
        if isinstance(labels, Array) and traced:
            labels = _traced_matrix_to_ids(labels)
        else:
            labels = _matrix_to_ids(np.asarray(labels))
    one_per_row = labels.shape == shape
    several_per_row = labels.shape[:-1] == shape and labels.shape[-1:] != (0,)
    if not jnp.issubdtype(labels.dtype, jnp.integer) or not (one_per_row or several_per_row):
        raise UsageError(
            f"labels must be integer class ids of shape {shape}, or with one more axis for several a row, "
            f"not {labels.dtype} of shape {labels.shape}"
        )
    if not traced and labels.size:
        _check_range(labels, num_classes)
    return jnp.asarray(labels)


def _check_range(labels: Array | np.ndarray, num_classes: int) -> None:
    with jax.ensure_compile_time_eval():
        extremes = int(labels.min()), int(labels.max())
    for label in extremes:
        if not IGNORED <= label < num_classes:
            remedy = f"use 0 to {num_classes - 1}, or -1 to ignore a row"
            if label < 0:
                remedy += f", or pass ignore_index={label}"
            raise UsageError(f"label {label} is not a class: {remedy}")


def mask_ignored(labels: ArrayLike, ignore_index: int | None, matrix_shape: tuple[int, ...]) -> ArrayLike:
    """Replaces each label that equals `ignore_index` with `IGNORED`. A label matrix has that shape."""
    if ignore_index is None:
        return labels
    if np.shape(labels) == matrix_shape and (hasattr(labels, "tocsr") or ignore_index in (0, 1)):
        labels = checked_labels(labels, matrix_shape[:-1], matrix_shape[-1])  # Its entries are not ids.
    ids: Any = labels if isinstance(labels, Array) else np.asarray(labels)
    if ids.dtype.kind == "u":  # An unsigned type cannot hold −1.
        ids = ids.astype(np.int32)
    where = jnp.where if isinstance(ids, Array) else np.where
    return where(ids == ignore_index, IGNORED, ids)


def checked_exclusions(exclude: ArrayLike | None, shape: tuple[int, ...], num_classes: int) -> Array | None:
    """Converts excluded classes, in any form that labels take, to int32 ids. None if there are none."""
    if exclude is None or np.shape(exclude) == (*shape, 0):
        return None
    try:
        return checked_labels(exclude, shape, num_classes).astype(jnp.int32)
    except UsageError as error:
        raise UsageError(f"exclude is given as labels are, and {error}") from None


def _padded(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Splits flat ids into rows of these lengths, padded with `IGNORED` to the longest."""
    rows = np.full((len(counts), counts.max(initial=1)), IGNORED, np.int32)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = ids
    return rows


def _matrix_to_ids(labels: np.ndarray) -> np.ndarray:
    """Converts a label matrix of 0 and 1 to padded ids. Any other values are ids already."""
    if not np.isin(labels, (0, 1)).all():
        return labels
    if labels.shape[-1] == 2 and labels.dtype.kind in "iu":
        raise UsageError(
            "labels of 0 and 1 for two classes may be ids or a label matrix; pass a matrix as booleans, "
            "or give ids one more column of -1"
        )
    marks = labels.reshape(-1, labels.shape[-1]) != 0
    ids = _padded(np.nonzero(marks)[1], marks.sum(axis=1))
    return ids.reshape(*labels.shape[:-1], ids.shape[1])


def _traced_matrix_to_ids(labels: Array) -> Array:
    """`_matrix_to_ids` for traced labels, whose values can neither set the width nor raise an error.

    So the result keeps one column a class, and invalid labels become an id out of range, whose loss is NaN.
    """
    num_classes = labels.shape[-1]
    out_of_range = num_classes
    is_integer = jnp.issubdtype(labels.dtype, jnp.integer)
    is_ambiguous = is_integer and num_classes == 2
    ids = jnp.where(labels != 0, jnp.arange(num_classes), IGNORED)
    is_matrix = jnp.all((labels == 0) | (labels == 1))
    result_if_matrix = out_of_range if is_ambiguous else ids
    result_if_ids = labels if is_integer else out_of_range
    return jnp.where(is_matrix, result_if_matrix, result_if_ids)


def in_range(labels: Array, num_classes: int) -> Array:
    """Whether each row of labels (rows, width) holds only class ids and `IGNORED`."""
    ids = labels.astype(jnp.int32)
    # The cast can wrap a wide or unsigned id around into the valid range.
    fits_int32 = (ids.astype(labels.dtype) == labels) & ((ids < 0) == (labels < 0))
    return jnp.all(fits_int32 & (ids >= IGNORED) & (ids < num_classes), axis=1)


def label_sets(labels: Array, num_classes: int) -> tuple[Array, Array]:
    """Removes repeats from each row of labels (rows, width), and finds the rows whose ids are all in range.

    Returns:
        The int32 ids, and whether each row is valid. A row's largest id comes first, so column 0 is
        `IGNORED` only if the row has no label. Repeats, and all ids of an invalid row, become `IGNORED`.
    """
    valid = in_range(labels, num_classes)
    ids = jnp.where(valid[:, None], labels.astype(jnp.int32), IGNORED)
    if ids.shape[1] > 1:
        ids = jnp.sort(ids, axis=1, descending=True)
        is_repeat = jnp.diff(ids, axis=1, prepend=IGNORED) == 0
        ids = jnp.where(is_repeat, IGNORED, ids)
    return ids, valid


def exclusion_sets(excluded: Array, labels: Array, num_classes: int) -> tuple[Array, Array]:
    """`label_sets` of the excluded classes, less each row's own labels, which are never left out."""
    is_label = (excluded[:, :, None] == labels[:, None]).any(axis=2)
    return label_sets(jnp.where(is_label, IGNORED, excluded), num_classes)
