"""Copying rows from one sharded table to another, without their leaving the devices."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax import Array

from hypdist.sharding.layout import Layout, round_up
from hypdist.sharding.rows import NO_ROW, put_rows, take_rows
from hypdist.sharding.table import ShardedTable

_ROWS_AT_A_TIME = 2**15


def copy_rows(old: ShardedTable, new: ShardedTable, sources: np.ndarray) -> str:
    """Overwrites each row i of `new` with row `sources[i]` of `old`, unless that id is −1.

    Returns a summary for the user: how many rows were kept, added and dropped.
    """
    kept = np.flatnonzero(sources >= 0)
    size = round_up(_ROWS_AT_A_TIME, jax.sharding.get_abstract_mesh().size)
    for start in range(0, len(kept), size):
        targets = kept[start : start + size]
        ids = np.full((2, size), NO_ROW, np.int32)  # A fixed shape, so that `_move` is not recompiled.
        ids[0, : len(targets)] = sources[targets]
        ids[1, : len(targets)] = targets
        for name, dim in new.class_dims.items():
            parameter = getattr(new, name)
            parameter.set_value(
                _move(old.layout(), new.layout(), dim, getattr(old, name)[...], parameter[...], ids)
            )
    return f"{len(kept):,} kept, {len(sources) - len(kept):,} added, {old.num_classes - len(kept):,} dropped"


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _move(source: Layout, target: Layout, dim: int, old: Array, new: Array, ids: np.ndarray) -> Array:
    """Copies the rows `ids[0]` of `old` to the rows `ids[1]` of `new`."""
    rows = take_rows(source, old, dim, ids[0])
    return put_rows(target, new, dim, ids[1], rows.astype(new.dtype))
