"""Streams one shard's classes past the batch, block by block, forwards and again backwards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shared, Table, stack_cotangent, stack_queries, unstack
from hypdist.kernels.tile import Formula, Planes, Queries, Summary
from hypdist.sharding.layout import Tree, vary, varying_axes

Carry = TypeVar("Carry")


class Inputs(NamedTuple):
    """What a device has besides its shard. Under `shard_map`, all must vary along the same axes."""

    queries: Queries
    labels: Array
    """The classes whose planes the loss scores apart, flat."""
    constants: Shared
    first: Array
    """The shard's first class id."""


class Sink(NamedTuple, Generic[Carry]):
    """Where the backward pass finds its parameters, and leaves each block's gradient."""

    carry: Carry
    read: Callable[[Carry, Array], Rows]
    """Gives the parameters of the block with this index."""
    write: Callable[[Carry, Array, Rows, Rows], Carry]
    """Takes a block's index, its parameters and their finished gradient."""
    batch_axes: tuple[str, ...]
    """The gradient is summed over these."""


class Pulled(NamedTuple, Generic[Carry]):
    carry: Carry
    queries: Queries
    constants: Shared
    summary: Summary | None


@dataclasses.dataclass(frozen=True)
class Walk:
    backend: Backend
    formula: Formula
    table: Table

    def _positions(self, inputs: Inputs) -> Array:
        return jnp.clip(inputs.labels - inputs.first, 0, self.table.local_classes - 1)

    def targets(self, inputs: Inputs, shard: Rows) -> Planes:
        """The planes of the labels. A label that is elsewhere gets some class's plane."""
        rows = self.table.take(vary(shard, varying_axes(inputs.queries)), self._positions(inputs))
        return self.table.planes(rows, inputs.constants)

    def forward(self, inputs: Inputs, shard: Rows, *, keep: bool) -> tuple[Summary, Array | None]:
        """Each row's summary of the classes other than its own label, and any products to `keep`."""
        formula, table, axes = self.formula, self.table, varying_axes(inputs.queries)
        batch = stack_queries(inputs.queries, self.backend.block.rows)

        def visit(carry: tuple[Array, Summary], _: None) -> tuple[tuple[Array, Summary], Array | None]:
            index, summary = carry
            planes = table.planes(vary(table.read(shard, index), axes), inputs.constants)
            ids = table.ids(index, inputs.first)

            def visit_rows(rows: Queries) -> tuple[Summary, Array | None]:
                if keep and self.backend.keeps_products:
                    spatial = formula.spatial(rows, planes)
                    return formula.summarize(rows, planes, ids, spatial), spatial
                return self.backend.summarize(formula, rows, planes, ids), None

            found, kept = lax.map(visit_rows, batch)
            return (index + 1, summary.merge(found)), kept

        (_, summary), kept = lax.scan(visit, (jnp.int32(0), Summary.empty(batch.time)), length=table.count)
        return unstack(summary, len(inputs.queries.time)), kept

    def backward(
        self,
        inputs: Inputs,
        kept: Array | None,
        cotangents: tuple[Summary, Planes],
        sink: Sink[Carry],
        *,
        summarize: bool = False,
    ) -> Pulled[Carry]:
        """Pulls back the cotangents of `forward` and `targets`. The first has the forward pass's `peak`.

        The shard's gradient is finished block by block: the targets' part is added to it, and it is summed
        over the axes that split the batch. Done outside, either would need an array the size of the table.
        With `summarize`, this pass also does the forward one's work, on the tiles that it has at hand.
        """
        backend, formula, table = self.backend, self.formula, self.table
        batch, axes = stack_queries(inputs.queries, backend.block.rows), varying_axes(inputs.queries)
        cotangent = stack_cotangent(cotangents[0], backend.block.rows)

        def visit(sums: Any, products: Array | None) -> tuple[Any, None]:
            index, carry, d_batch, d_constants, summary = sums
            parameters, ids = sink.read(carry, index), table.ids(index, inputs.first)
            # Narrow parameters get a gradient that is rounded once, after its sum over the mesh.
            wide = {name: rows.astype(batch.time.dtype) for name, rows in parameters.items()}
            planes, pull_back = jax.vjp(table.planes, vary(wide, axes), inputs.constants)

            def visit_rows(d_planes: Planes, tile: tuple[Queries, Summary, Array | None]) -> Any:
                rows, d_summary, spatial = tile
                gradients = (
                    backend.gradients(formula, rows, planes, ids, d_summary)
                    if spatial is None
                    else formula.gradients(rows, planes, ids, d_summary, spatial)
                )
                found = backend.summarize(formula, rows, planes, ids) if summarize else None
                return _plus(d_planes, gradients.planes), ((gradients.time, gradients.space), found)

            d_planes, (d_rows, found) = lax.scan(
                visit_rows, _zeros_like(planes), (batch, cotangent, products)
            )
            d_block, d_shared = pull_back(table.add(d_planes, index, self._positions(inputs), cotangents[1]))
            d_block = lax.psum(d_block, sink.batch_axes) if sink.batch_axes else d_block
            d_block = {name: rows.astype(parameters[name].dtype) for name, rows in d_block.items()}
            carry = sink.write(carry, index, parameters, d_block)
            summary = summary and summary.merge(found)
            return (index - 1, carry, _plus(d_batch, d_rows), _plus(d_constants, d_shared), summary), None

        zeros = _zeros_like(((batch.time, batch.space), inputs.constants))
        sums: Any = (
            jnp.int32(table.count - 1),
            sink.carry,
            *zeros,
            Summary.empty(batch.time) if summarize else None,
        )
        _, carry, d_batch, d_constants, summary = lax.scan(
            visit, sums, kept, length=table.count, reverse=True
        )[0]
        (d_time, d_space), summary = (unstack(part, len(inputs.queries.time)) for part in (d_batch, summary))
        d_queries = jax.tree.map(lambda _: None, inputs.queries)._replace(time=d_time, space=d_space)
        return Pulled(carry, d_queries, d_constants, summary)


def _plus(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(jnp.add, left, right)


def _zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def stream(walk: Walk, inputs: Inputs, shard: Rows) -> tuple[Summary, Planes]:
    """`Walk.forward` and `Walk.targets`, differentiable. `peak` is a constant to the VJP."""
    return walk.forward(inputs, shard, keep=False)[0], walk.targets(inputs, shard)


_Residuals = tuple[Inputs, Rows, Array, Array | None]


def _forward(walk: Walk, inputs: Inputs, shard: Rows) -> tuple[tuple[Summary, Planes], _Residuals]:
    summary, kept = walk.forward(inputs, shard, keep=True)
    return (summary, walk.targets(inputs, shard)), (inputs, shard, summary.peak, kept)


def _backward(walk: Walk, residuals: _Residuals, cotangents: tuple[Summary, Planes]) -> tuple[Inputs, Rows]:
    inputs, shard, peak, kept = residuals
    sink = Sink(
        _zeros_like(shard),
        lambda _, index: walk.table.read(shard, index),
        lambda d_shard, index, _, d_block: walk.table.write(d_shard, index, d_block),
        tuple(sorted(varying_axes(inputs.queries) - varying_axes(shard))),
    )
    pulled = walk.backward(inputs, kept, (cotangents[0]._replace(peak=peak), cotangents[1]), sink)
    d_inputs = Inputs(pulled.queries, None, pulled.constants, None)  # type: ignore[arg-type]
    return d_inputs, pulled.carry


stream.defvjp(_forward, _backward)
