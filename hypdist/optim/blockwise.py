"""Applying a row-wise update to a large table a block at a time."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.optim.span import Moments
from hypdist.sharding.layout import Tree

_Carry = tuple[tuple[Array, Moments], tuple[Array, Moments]]
"""The loop's state: the whole gradient and moments, which the results overwrite, and their next block."""


def update_in_blocks(
    function: Callable[[Array, Array, Moments], tuple[Array, Moments]],
    x: Array,
    grad: Array,
    moments: Moments,
    entries: int,
) -> tuple[Array, Moments]:
    """Computes `function(x, grad, moments)` on blocks of rows, of about `entries` numbers each.

    A step on a manifold has several inner products, and XLA stores the operands of each. For a whole
    table those would be copies of it; for a block they stay in cache. To need no new table-sized array, the
    loop writes each block's update over its gradient, and its new moments over the old ones.
    """
    rows = max(1, entries * len(x) // max(1, x.size))
    if x.ndim < 2 or len(x) <= rows:
        return function(x, grad, moments)

    def read(arrays: Tree, index: Array | int) -> Tree:
        return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, index * rows, rows), arrays)

    def visit(index: Array, carry: _Carry) -> _Carry:
        results, block = carry
        # A dynamic read or write at `index * rows` that would pass the end is moved back to `start`. So the
        # last block may overlap the one before it, whose rows hold results already and must keep them.
        start = jnp.minimum(index * rows, len(x) - rows)
        is_new_row = (start + jnp.arange(rows)) >= index * rows

        def write(whole: Array, old: Array, new: Array) -> Array:
            part = jnp.where(jnp.expand_dims(is_new_row, range(1, new.ndim)), new, old)
            return lax.dynamic_update_slice_in_dim(whole, part, index * rows, 0)

        results = jax.tree.map(write, results, block, function(read(x, index), *block))
        # Each iteration reads the next one's block. If it read its own, XLA would fuse the read of one
        # array into the write of another, and then copy both whole to keep them apart.
        return results, read(results, index + 1)

    num_blocks = -(-len(x) // rows)
    first_block = read((grad, moments), 0)
    results, _ = lax.fori_loop(0, num_blocks, visit, ((grad, moments), first_block))
    return results
