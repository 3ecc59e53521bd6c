"""Applying a row-wise update to a large table a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def update_in_blocks(
    function: Callable[[Array, Array, Any], tuple[Array, Any]],
    x: Array,
    grad: Array,
    moments: Any,
    entries: int,
) -> tuple[Array, Any]:
    """`function(x, grad, moments)`, on about `entries` numbers of each array at a time.

    A step on a manifold has a dozen inner products, and XLA stores the operands of each. For a whole
    table those would be several copies of it; for a block they stay in cache. Each block of the
    update overwrites that of the gradient.
    """
    rows = max(1, entries * len(x) // max(1, x.size))
    if x.ndim < 2 or len(x) <= rows:
        return function(x, grad, moments)

    def visit(start: Array | int, size: int, results: tuple[Array, Any]) -> tuple[Array, Any]:
        block = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), (x, *results))
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            function(*block),
        )

    count, rest = divmod(len(x), rows)
    results = lax.fori_loop(0, count, lambda i, results: visit(i * rows, rows, results), (grad, moments))
    return visit(count * rows, rest, results) if rest else results
