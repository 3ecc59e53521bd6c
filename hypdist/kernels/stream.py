"""Streams one shard's classes past the batch, block by block, with a VJP that recomputes each block."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Table, stack_cotangent, stack_queries, unstack
from hypdist.kernels.tile import Formula, Planes, Queries, Summary
from hypdist.sharding.layout import vary, varying_axes


def _plus(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _positions(table: Table, labels: Array, first: Array) -> Array:
    return jnp.clip(labels - first, 0, table.local_classes - 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def stream(
    backend: Backend,
    formula: Formula,
    table: Table,
    queries: Queries,
    labels: Array,
    shard: Rows,
    constants: Any,
    first: Array,
) -> tuple[Summary, Planes]:
    """Each row's summary of the shard's classes other than its own label, and the planes of `labels`.

    `first` is the shard's first class id. A label that is elsewhere gets some class's plane.
    `peak` is a constant to the VJP.

    Under `shard_map`, all arguments but `shard` must vary along the same axes. The shard's gradient is
    finished block by block: the targets' part is added to it, and it is summed over the axes that split
    the batch. Done outside, either would need a second array the size of the table.
    """
    batch, axes = stack_queries(queries, backend.block.rows), varying_axes(queries)

    def visit(index: Array, summary: Summary) -> Summary:
        planes, ids = table.planes(vary(table.read(shard, index), axes), constants), table.ids(index, first)
        return summary.merge(lax.map(lambda rows: backend.summarize(formula, rows, planes, ids), batch))

    summary = lax.fori_loop(0, table.count, visit, Summary.empty(batch.time))
    targets = table.take(vary(shard, axes), _positions(table, labels, first))
    return unstack(summary, len(queries.time)), table.planes(targets, constants)


def _forward(backend: Backend, formula: Formula, table: Table, *inputs: Any) -> tuple[Any, Any]:
    summary, targets = stream(backend, formula, table, *inputs)
    return (summary, targets), (*inputs, summary.peak)


def _backward(
    backend: Backend, formula: Formula, table: Table, residuals: Any, cotangents: tuple[Summary, Planes]
) -> tuple[Queries, None, Rows, Any, None]:
    queries, labels, shard, constants, first, peak = residuals
    d_summary, d_targets = cotangents
    batch, axes = stack_queries(queries, backend.block.rows), varying_axes(queries)
    cotangent = stack_cotangent(d_summary._replace(peak=peak), backend.block.rows)
    batch_axes = tuple(sorted(axes - varying_axes(shard)))

    def visit(step: Array, sums: Any) -> Any:
        d_batch, d_shard, d_constants = sums
        index = table.count - 1 - step
        planes, pull_back = jax.vjp(table.planes, vary(table.read(shard, index), axes), constants)
        ids = table.ids(index, first)

        def visit_rows(d_planes: Planes, rows: tuple[Queries, Summary]) -> tuple[Planes, tuple[Array, Array]]:
            gradients = backend.gradients(formula, rows[0], planes, ids, rows[1])
            return _plus(d_planes, gradients.planes), (gradients.time, gradients.space)

        d_planes, d_rows = lax.scan(visit_rows, _zeros_like(planes), (batch, cotangent))
        d_block, d_shared = pull_back(table.add(d_planes, index, _positions(table, labels, first), d_targets))
        d_block = lax.psum(d_block, batch_axes) if batch_axes else d_block
        return _plus(d_batch, d_rows), table.write(d_shard, index, d_block), _plus(d_constants, d_shared)

    sums = _zeros_like(((batch.time, batch.space), shard, constants))
    d_batch, d_shard, d_constants = lax.fori_loop(0, table.count, visit, sums)
    d_time, d_space = unstack(d_batch, len(queries.time))
    d_queries = queries._replace(time=d_time, space=d_space, floor=None, labels=None)
    return d_queries, None, d_shard, d_constants, None


stream.defvjp(_forward, _backward)
