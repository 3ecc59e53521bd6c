"""Reading and writing some rows of a sharded table, at a cost that does not depend on its size.

Call these with every mesh axis in Auto mode, as `Layout.run` does. A table's rows lie along its axis `dim`.
Where the table is split, the ids are replicated, and each device handles those that fall in its own shard.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.sharding.layout import Layout, pad_rows

NO_ROW = 2**31 - 1
"""Pads an array of ids to its static size. It sorts last."""


def distinct(ids: Array, size: int) -> Array:
    """Sorts the ids that are not negative, drops repeats, and pads them to `size` with `NO_ROW`."""
    ids = jnp.sort(jnp.where(ids < 0, NO_ROW, ids.astype(jnp.int32)).reshape(-1))
    differs_from_previous = jnp.diff(ids, prepend=ids[:1]) > 0
    # Equal ids get the same position, so they overwrite each other.
    position = jnp.cumsum(differs_from_previous, dtype=jnp.int32)
    return jnp.full(size, NO_ROW, jnp.int32).at[position].set(ids, mode="drop")


def positions(sorted_ids: Array, ids: Array) -> Array:
    """Finds each id's position in `sorted_ids`, or −1 if it is not there."""
    found = jnp.minimum(jnp.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return jnp.where(sorted_ids[found] == ids, found, -1)


def _index(layout: Layout, shard: Array, dim: int, ids: Array) -> tuple[slice | Array, ...]:
    """The index that selects these ids from a shard.

    Negative ids and other devices' rows get a position past its end, which reads as 0 and is not written.
    """
    size = shard.shape[dim]
    local = ids - layout.first_class(size)
    # A negative position would wrap around. The rows of later shards are past the end already.
    local = jnp.where((ids >= 0) & (local >= 0), local, size)
    leading_axes = (slice(None),) * dim
    return (*leading_axes, local)


def take_rows(layout: Layout, table: Array, dim: int, ids: Array) -> Array:
    """Gathers the rows `ids` into a smaller table that is sharded like `table`. Ids out of range give 0.

    The result is padded with rows of zeros, to a multiple of the number of class shards.
    """

    def take(shard: Array, ids: Array) -> Array:
        rows = shard.at[_index(layout, shard, dim, ids)].get(mode="fill", fill_value=0)
        if not layout.class_axes:
            return rows
        return lax.psum_scatter(rows, layout.class_axes, scatter_dimension=dim, tiled=True)

    if not layout.class_axes:  # Every device has every row, so the ids may stay split.
        return take(table, ids)
    spec = layout.class_spec(dim)
    return layout.shard_map(take, (spec, P()), spec)(table, pad_rows(ids, layout.class_shards, NO_ROW))


def put_rows(layout: Layout, table: Array, dim: int, ids: Array, rows: Array) -> Array:
    """Writes back rows from `take_rows`, for ids without repeats. It is in place if `table` is donated."""

    def put(shard: Array, ids: Array, rows: Array) -> Array:
        if layout.class_axes:
            rows = lax.all_gather(rows, layout.class_axes, axis=dim, tiled=True)
        return shard.at[_index(layout, shard, dim, ids)].set(rows, mode="drop")

    spec = layout.class_spec(dim)
    ids = pad_rows(ids, layout.class_shards, NO_ROW)
    return layout.shard_map(put, (spec, P(), spec), spec)(table, ids, rows)
