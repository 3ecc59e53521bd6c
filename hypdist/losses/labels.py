"""Checking class ids, and bringing them into the one form that the kernels take."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError

IGNORED = -1
"""Stands for no label."""


def checked_labels(labels: ArrayLike, shape: tuple[int, ...], num_classes: int) -> Array:
    """Ids of `shape`, or with one more axis for several labels a row. Known values are checked."""
    traced = isinstance(labels, jax.core.Tracer)
    if not isinstance(labels, Array):
        labels = np.asarray(labels)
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
                )
    return jnp.asarray(labels)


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
