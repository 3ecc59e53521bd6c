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
"""Stands for no label."""


def checked_labels(labels: ArrayLike, shape: tuple[int, ...], num_classes: int) -> Array:
    """Ids of `shape`, or with one more axis for several labels a row. Known values are checked.

    With an entry for each class, all 0 or 1, they are a label matrix: as ids they would be full of repeats.
    """
    if hasattr(labels, "tocsr") and labels.shape == (*shape, num_classes):  # type: ignore[union-attr]
        marks = (labels != 0).tocsr()  # type: ignore[union-attr]
        labels = _filled(marks.indices, np.diff(marks.indptr))
    traced = isinstance(labels, jax.core.Tracer)
    if not isinstance(labels, Array):
        labels = np.asarray(labels)
    if labels.shape == (*shape, num_classes) and num_classes > 1:
        labels = (
            _traced_matrix(labels)
            if isinstance(labels, Array) and traced
            else _known_matrix(np.asarray(labels))
        )
    several = labels.shape[:-1] == shape and labels.shape[-1:] != (0,)
    if not jnp.issubdtype(labels.dtype, jnp.integer) or not (labels.shape == shape or several):
        raise UsageError(
            f"labels must be integer class ids of shape {shape}, or with one more axis for several a row, "
            f"not {labels.dtype} of shape {labels.shape}"
        )
    if not traced and labels.size:
        with jax.ensure_compile_time_eval():
            extremes = int(labels.min()), int(labels.max())
        for label in extremes:
            if not IGNORED <= label < num_classes:
                raise UsageError(
                    f"label {label} is not a class: use 0 to {num_classes - 1}, or -1 to ignore a row"
                    + f", or pass ignore_index={label}" * (label < 0)
                )
    return jnp.asarray(labels)


def without(labels: ArrayLike, ignore_index: int | None) -> ArrayLike:
    """With `IGNORED` in its place."""
    if ignore_index is None:
        return labels
    ids: Any = labels if isinstance(labels, Array) else np.asarray(labels)
    ids = ids.astype(np.int32) if ids.dtype.kind == "u" else ids
    return (jnp if isinstance(ids, Array) else np).where(ids == ignore_index, IGNORED, ids)


def checked_exclusions(exclude: ArrayLike | None, shape: tuple[int, ...], num_classes: int) -> Array | None:
    """They take any form that labels do."""
    if exclude is None or np.shape(exclude) == (*shape, 0):
        return None
    try:
        return checked_labels(exclude, shape, num_classes).astype(jnp.int32)
    except UsageError as error:
        raise UsageError(f"exclude is given as labels are, and {error}") from None


def _filled(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    rows = np.full((len(counts), counts.max(initial=1)), IGNORED, np.int32)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = ids
    return rows


def _known_matrix(labels: np.ndarray) -> np.ndarray:
    if not np.isin(labels, (0, 1)).all():
        return labels
    if labels.shape[-1] == 2 and labels.dtype.kind in "iu":
        raise UsageError(
            "labels of 0 and 1 for two classes may be ids or a label matrix; pass a matrix as booleans, "
            "or give ids one more column of -1"
        )
    marks = labels.reshape(-1, labels.shape[-1]) != 0
    ids = _filled(np.nonzero(marks)[1], marks.sum(axis=1))
    return ids.reshape(*labels.shape[:-1], ids.shape[1])


def _traced_matrix(labels: Array) -> Array:
    """What `_known_matrix` would refuse becomes an id out of range, whose loss is NaN."""
    width, whole = labels.shape[-1], jnp.issubdtype(labels.dtype, jnp.integer)
    ids = jnp.where(labels != 0, jnp.arange(width), IGNORED)
    is_matrix = jnp.all((labels == 0) | (labels == 1))
    return jnp.where(is_matrix, width if whole and width == 2 else ids, labels if whole else width)


def label_sets(labels: Array, num_classes: int) -> tuple[Array, Array]:
    """For labels (rows, width): each row's classes once, with one of them first; and which rows are valid."""
    ids = labels.astype(jnp.int32)
    fits = (ids.astype(labels.dtype) == labels) & ((ids < 0) == (labels < 0))
    valid = jnp.all(fits & (ids >= IGNORED) & (ids < num_classes), axis=1)
    ids = jnp.where(valid[:, None], ids, IGNORED)
    if ids.shape[1] > 1:
        ids = jnp.sort(ids, axis=1, descending=True)
        ids = jnp.where(jnp.diff(ids, axis=1, prepend=IGNORED) == 0, IGNORED, ids)
    return ids, valid
