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


def _plus(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _target_positions(table: Table, queries: Queries, first: Array) -> Array:
    return jnp.clip(queries.labels - first, 0, table.local_classes - 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def stream(
    backend: Backend,
    formula: Formula,
    table: Table,
    queries: Queries,
    shard: Rows,
    constants: Any,
    first: Array,
) -> tuple[Summary, Rows]:
    """Each row's summary of the shard's classes other than its target, and the target's own parameters.

    `first` is the shard's first class id. A row whose target is elsewhere gets some class's parameters.
    `peak` is a constant to the VJP. The targets are gathered in here so that their gradient is added
    to the streamed one in place: outside, it would be a second array the size of the table.

    Under `shard_map`, all the arguments must vary along the same axes.
    """
    batch = stack_queries(queries, backend.block.rows)

    def visit(summary: Summary, index: Array) -> tuple[Summary, None]:
        planes, ids = table.planes(table.read(shard, index), constants), table.ids(index, first)
        return summary.merge(lax.map(lambda rows: backend.summarize(formula, rows, planes, ids), batch)), None

    summary, _ = lax.scan(visit, Summary.empty(batch.time), jnp.arange(table.count, dtype=jnp.int32))
    return unstack(summary, len(queries.time)), table.take(shard, _target_positions(table, queries, first))


def _forward(backend: Backend, formula: Formula, table: Table, *inputs: Any) -> tuple[Any, Any]:
    summary, targets = stream(backend, formula, table, *inputs)
    return (summary, targets), (*inputs, summary.peak)


def _backward(
    backend: Backend, formula: Formula, table: Table, residuals: Any, cotangents: tuple[Summary, Rows]
) -> tuple[Queries, Rows, Any, None]:
    queries, shard, constants, first, peak = residuals
    d_summary, d_targets = cotangents
    batch = stack_queries(queries, backend.block.rows)
    cotangent = stack_cotangent(d_summary._replace(peak=peak), backend.block.rows)

    def visit(sums: Any, index: Array) -> tuple[Any, None]:
        d_batch, d_shard, d_constants = sums
        planes, pull_back = jax.vjp(table.planes, table.read(shard, index), constants)
        ids = table.ids(index, first)

        def visit_rows(d_planes: Planes, rows: tuple[Queries, Summary]) -> tuple[Planes, tuple[Array, Array]]:
            gradients = backend.gradients(formula, rows[0], planes, ids, rows[1])
            return _plus(d_planes, gradients.planes), (gradients.time, gradients.space)

        d_planes, d_rows = lax.scan(visit_rows, _zeros_like(planes), (batch, cotangent))
        d_block, d_shared = pull_back(d_planes)
        return (
            _plus(d_batch, d_rows),
            table.write(d_shard, index, d_block),
            _plus(d_constants, d_shared),
        ), None

    zeros = _zeros_like(((batch.time, batch.space), shard, constants))
    (d_batch, d_shard, d_constants), _ = lax.scan(
        visit, zeros, jnp.arange(table.count, dtype=jnp.int32), reverse=True
    )
    d_time, d_space = unstack(d_batch, len(queries.time))
    d_shard = table.add(d_shard, _target_positions(table, queries, first), d_targets)
    return Queries(d_time, d_space, None, None), d_shard, d_constants, None  # type: ignore[arg-type]


stream.defvjp(_forward, _backward)
