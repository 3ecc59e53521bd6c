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
from hypdist.kernels.tile import Formula, Linearized, Planes, Queries, Slopes, Summary
from hypdist.sharding.layout import Tree, vary, varying_axes

Carry = TypeVar("Carry")


class ShardInputs(NamedTuple):
    """What a device has besides its shard. Under `shard_map`, all must vary along the same axes."""

    queries: Queries
    labels: Array
    """Every label of every row, flattened; `Queries.labels` has only each row's first.

    The loss gets their planes from `Walk.targets`, and scores them itself.
    """
    constants: Shared
    first: Array
    """The shard's first class id."""


class Sink(NamedTuple, Generic[Carry]):
    """Where the backward pass finds its parameters, and leaves each block's gradient.

    `stream` collects the blocks' gradients in one array. `hypdist.losses.updating` instead gives each to the
    optimizer at once, and never holds the whole.
    """

    carry: Carry
    """The initial state, which `write` updates from block to block."""
    read: Callable[[Carry, Array], Rows]
    """Gives the parameters of the block with this index."""
    write: Callable[[Carry, Array, Rows, Rows], Carry]
    """Takes a block's index, its parameters and their finished gradient."""
    batch_axes: tuple[str, ...]
    """The mesh axes that split the batch. A block's gradient is summed over them before `write`."""


class Kept(NamedTuple):
    """What the forward pass leaves for the backward one. Its rows are stacked by block."""

    products: Array | None
    """Every block's `Formula.spatial`, if `Backend.keeps_products`."""
    linearized: Linearized
    """The shard's summary, with its gradients for the rows if `Backend.linearizes`."""


class Pulled(NamedTuple, Generic[Carry]):
    """The results of `Walk.backward`."""

    carry: Carry
    """The sink's state after all blocks."""
    queries: Queries
    """The gradients of `time` and `space`. The other fields hold None."""
    constants: Shared
    """The gradient of `ShardInputs.constants`."""
    summary: Summary
    """The forward pass's result, for a caller that skipped that pass."""


@dataclasses.dataclass(frozen=True)
class Walk:
    """The loss's forward and backward loops over the blocks of one shard."""

    backend: Backend
    formula: Formula
    table: Table

    def _positions(self, inputs: ShardInputs) -> Array:
        return jnp.clip(inputs.labels - inputs.first, 0, self.table.local_classes - 1)

    def targets(self, inputs: ShardInputs, shard: Rows) -> Planes:
        """The planes of the labels. A label on another shard gets some class's plane."""
        rows = self.table.take(vary(shard, varying_axes(inputs.queries)), self._positions(inputs))
        return self.table.planes(rows, inputs.constants)

    def _nothing(self, batch: Queries, linearize: bool) -> Linearized:
        """The summary of no classes, with zero derivatives where they are needed: the start of a merge."""
        formula, zeros = self.formula, Slopes.zeros(batch)
        linearize = linearize and self.backend.linearizes
        return Linearized(
            Summary.empty(batch.time),
            zeros if linearize and not formula.binary else None,
            zeros if linearize and (formula.binary or formula.smoothing) else None,
        )

    def forward(self, inputs: ShardInputs, shard: Rows, *, keep: bool) -> tuple[Summary, Kept]:
        """Each row's summary of the classes other than its own label. `keep` prepares for a backward pass."""
        backend, formula, table, axes = self.backend, self.formula, self.table, varying_axes(inputs.queries)
        batch = stack_queries(formula.rounded(inputs.queries), backend.block.rows)

        def visit(so_far: Linearized, index: Array, _: None) -> tuple[Linearized, Array | None]:
            planes = table.planes(vary(table.read(shard, index), axes), inputs.constants)
            ids = table.ids(index, inputs.first)

            def visit_rows(rows: Queries) -> tuple[Linearized, Array | None]:
                if not keep:
                    return Linearized(backend.summarize(formula, rows, planes, ids), None, None), None
                if backend.keeps_products:
                    spatial = formula.spatial(rows, planes)
                    return Linearized(formula.summarize(rows, planes, ids, spatial), None, None), spatial
                return backend.linearize(formula, rows, planes, ids), None

            found, products = lax.map(visit_rows, batch)
            return so_far.merge(found), products

        found, products = _scan_blocks(visit, self._nothing(batch, keep), None, table.count)
        return unstack(found.summary, len(inputs.queries.time)), Kept(products, found)

    def backward(
        self, inputs: ShardInputs, kept: Kept | None, cotangents: tuple[Summary, Planes], sink: Sink[Carry]
    ) -> Pulled[Carry]:
        """The backward pass, given the cotangents of the results of `forward` and of `targets`.

        The peak has no gradient, so `cotangents[0].peak` carries a value instead: the peak that the loss
        measured `mass` against.

        The shard's gradient is finished block by block: the targets' part is added to it, and it is summed
        over the axes that split the batch. Done outside, either would need an array the size of the table.
        If `kept` is None, there was no forward pass, and this one also computes the summary as it goes.
        """
        backend, formula, table = self.backend, self.formula, self.table
        batch = stack_queries(formula.rounded(inputs.queries), backend.block.rows)
        axes = varying_axes(inputs.queries)
        cotangent = stack_cotangent(cotangents[0], backend.block.rows)
        d_targets = cotangents[1]

        def visit(sums: _Sums, index: Array, products: Array | None) -> tuple[_Sums, None]:
            parameters, ids = sink.read(sums.carry, index), table.ids(index, inputs.first)
            # Widened first, so that a bfloat16 parameter's gradient is rounded once, after the mesh sums it.
            wide = {name: rows.astype(batch.time.dtype) for name, rows in parameters.items()}
            planes, pull_back = jax.vjp(table.planes, vary(wide, axes), inputs.constants)

            def visit_rows(d_planes: Planes, tile: tuple[Queries, Summary, Array | None]) -> Any:
                rows, d_summary, spatial = tile
                if spatial is None:
                    gradients = backend.gradients(formula, rows, planes, ids, d_summary)
                else:
                    gradients = formula.gradients(rows, planes, ids, d_summary, spatial)
                found = None if kept else backend.linearize(formula, rows, planes, ids)
                # `WeightedPlanes` have one more field than their gradient, which stays zero.
                summed = _plus(Planes(*d_planes[: len(gradients.planes)]), gradients.planes)
                return d_planes._replace(**summed._asdict()), (gradients.rows, found)

            d_planes, (d_rows, found) = lax.scan(
                visit_rows, _zeros_like(planes), (batch, cotangent, products)
            )
            d_planes = table.add(d_planes, index, self._positions(inputs), d_targets)
            d_block, d_shared = pull_back(d_planes)
            d_block = lax.psum(d_block, sink.batch_axes) if sink.batch_axes else d_block
            d_block = {name: rows.astype(parameters[name].dtype) for name, rows in d_block.items()}
            return _Sums(
                sink.write(sums.carry, index, parameters, d_block),
                _plus(sums.d_rows, d_rows),
                _plus(sums.d_constants, d_shared),
                sums.linearized if kept else sums.linearized.merge(found),
            ), None

        start = _Sums(
            sink.carry,
            None if backend.linearizes else Slopes.zeros(batch),
            _zeros_like(inputs.constants),
            kept.linearized if kept else self._nothing(batch, linearize=True),
        )
        sums, _ = _scan_blocks(visit, start, kept.products if kept else None, table.count, reverse=True)
        d_rows = sums.linearized.pull_back(cotangent) if backend.linearizes else sums.d_rows
        (d_time, d_space), summary = unstack((d_rows, sums.linearized.summary), len(inputs.queries.time))
        d_queries = jax.tree.map(lambda _: None, inputs.queries)._replace(time=d_time, space=d_space)
        return Pulled(sums.carry, d_queries, sums.d_constants, summary)


class _Sums(NamedTuple):
    """What the backward pass carries from block to block."""

    carry: Any
    d_rows: Any
    d_constants: Shared
    linearized: Linearized


def _scan_blocks(
    visit: Callable[[Carry, Array, Any], tuple[Carry, Any]],
    start: Carry,
    xs: Any,
    count: int,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """`lax.scan` over `count` blocks, which also gives `visit` each block's index.

    The index is a counter in the carry, because an array of indices would grow with the table.
    """

    def step(counted: tuple[Array, Carry], x: Any) -> tuple[tuple[Array, Carry], Any]:
        index, carry = counted
        carry, y = visit(carry, index, x)
        return (index - 1 if reverse else index + 1, carry), y

    first = jnp.int32(count - 1 if reverse else 0)
    (_, end), ys = lax.scan(step, (first, start), xs, count, reverse=reverse)
    return end, ys


def _plus(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(jnp.add, left, right)


def _zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def stream(walk: Walk, inputs: ShardInputs, shard: Rows) -> tuple[Summary, Planes]:
    """The shard's summary (`Walk.forward`) and the labels' planes (`Walk.targets`), differentiable.

    The VJP treats the summary's `peak` as a constant, as log-sum-exp's usual `stop_gradient` does.
    """
    return walk.forward(inputs, shard, keep=False)[0], walk.targets(inputs, shard)


_Residuals = tuple[ShardInputs, Rows, Array, Kept]


def _forward(walk: Walk, inputs: ShardInputs, shard: Rows) -> tuple[tuple[Summary, Planes], _Residuals]:
    summary, kept = walk.forward(inputs, shard, keep=True)
    return (summary, walk.targets(inputs, shard)), (inputs, shard, summary.peak, kept)


def _backward(
    walk: Walk, residuals: _Residuals, cotangents: tuple[Summary, Planes]
) -> tuple[ShardInputs, Rows]:
    inputs, shard, peak, kept = residuals
    sink = Sink(
        carry=_zeros_like(shard),
        read=lambda _, index: walk.table.read(shard, index),
        write=lambda d_shard, index, _, d_block: walk.table.write(d_shard, index, d_block),
        batch_axes=tuple(sorted(varying_axes(inputs.queries) - varying_axes(shard))),
    )
    pulled = walk.backward(inputs, kept, (cotangents[0]._replace(peak=peak), cotangents[1]), sink)
    d_inputs = ShardInputs(pulled.queries, None, pulled.constants, None)  # type: ignore[arg-type]
    return d_inputs, pulled.carry


stream.defvjp(_forward, _backward)
