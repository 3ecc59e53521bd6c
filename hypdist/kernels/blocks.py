"""Cutting a shard's classes and a batch's rows into blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.tile import NO_LOGIT, Planes, Queries, Summary
from hypdist.sharding.layout import Tree, pad_rows

Shared = Any
"""A pytree of what all classes share, such as the curvature c, for `Table.planes`. It gets gradients."""

Rows = dict[str, Array]
"""A head's parameters by name, for some classes. These are rows of the head's table, not of the batch."""


class Shape(NamedTuple):
    """The size of a block or a tile."""

    rows: int
    classes: int


def stack(tree: Tree, size: int, fill: float = 0) -> Tree:
    """Pads each leaf's first axis to a multiple of `size`, and splits it into (count, size)."""
    return jax.tree.map(lambda leaf: pad_rows(leaf, size, fill).reshape(-1, size, *leaf.shape[1:]), tree)


def stack_queries(queries: Queries, size: int) -> Queries:
    """`stack`, with a floor for the padding rows that keeps every link finite."""
    return stack(queries, size)._replace(floor=stack(queries.floor, size, 1))


def stack_cotangent(cotangent: Summary, size: int) -> Summary:
    """`stack`, with a huge peak for the padding rows, so that exp(logit − peak) is 0 there and never ∞."""
    return stack(cotangent, size)._replace(peak=stack(cotangent.peak, size, -NO_LOGIT))


def unstack(tree: Tree, length: int) -> Tree:
    """Undoes `stack` for leaves that had `length` rows."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:length], tree)


@dataclasses.dataclass(frozen=True)
class Table:
    """How to read one shard of a head's parameters, `size` classes at a time, never copying the whole."""

    planes: Callable[[Rows, Shared], Planes]
    """Maps rows, classes first, and the constants that all classes share, to planes."""
    class_dims: dict[str, int]
    """For each parameter, the axis that runs over the classes."""
    num_classes: int
    """The classes in all shards together, without padding."""
    local_classes: int
    """The classes in one shard, with padding."""
    size: int
    """The classes in a block."""

    @property
    def count(self) -> int:
        """The number of blocks in the shard."""
        return -(-self.local_classes // self.size)

    def start(self, index: Array) -> Array:
        """A block's first position in the shard. The last block slides back over the one before it."""
        return jnp.minimum(index * self.size, self.local_classes - self.size).astype(jnp.int32)

    def _positions(self, index: Array) -> tuple[Array, Array]:
        """A block's positions in the shard, and which of them the block before it does not have."""
        local = self.start(index) + jnp.arange(self.size, dtype=jnp.int32)
        return local, local >= index * self.size

    def ids(self, index: Array, first: Array) -> Array:
        """A block's global class ids, in the shard whose first class has the id `first`.

        The id is −1 for padding, and for classes that the block before it has.
        """
        local, own = self._positions(index)
        return jnp.where(own & (first + local < self.num_classes), first + local, -1)

    def own(self, index: Array, rows: Array, others: Array) -> Array:
        """Takes `rows` for the classes that this block owns, and `others` for the rest.

        A block owns all its classes, except where the last one overlaps the one before it.
        """
        return jnp.where(jnp.expand_dims(self._positions(index)[1], range(1, rows.ndim)), rows, others)

    def read(self, shard: Rows, index: Array) -> Rows:
        if any(whole.dtype == jnp.bfloat16 for whole in shard.values()):
            # On a CPU, jax 0.10 slices bfloat16 as float32. Unless the shard seems to depend on the index,
            # it converts all of it ahead of the loop.
            shard, index = lax.optimization_barrier((shard, index))
        start, dims = self.start(index), self.class_dims
        return {
            name: jnp.moveaxis(lax.dynamic_slice_in_dim(whole, start, self.size, dims[name]), dims[name], 0)
            for name, whole in shard.items()
        }

    def write(self, shard: Rows, index: Array, rows: Rows) -> Rows:
        """Stores a block's rows in the shard.

        Write the blocks from last to first. The last may overlap the one before it, which owns the classes
        in the overlap and so must overwrite them.
        """
        start, dims = self.start(index), self.class_dims
        return {
            name: lax.dynamic_update_slice_in_dim(
                whole, jnp.moveaxis(rows[name], 0, dims[name]), start, dims[name]
            )
            for name, whole in shard.items()
        }

    def take(self, shard: Rows, local: Array) -> Rows:
        """The rows at these positions in the shard."""
        return {
            name: jnp.moveaxis(jnp.take(shard[name], local, axis=dim, mode="clip"), dim, 0)
            for name, dim in self.class_dims.items()
        }

    def add(self, block: Planes, index: Array, local: Array, planes: Planes) -> Planes:
        """Adds `planes[i]` to the class at position `local[i]` in the shard, if this block owns it."""
        # For a class that this block does not own, `within` is out of range, and the addition drops it.
        within = jnp.where(local >= index * self.size, local - self.start(index), self.size)
        return jax.tree.map(lambda total, part: total.at[within].add(part, mode="drop"), block, planes)
