"""The two launches. Every argument and result is stacked by tile.

The grid runs in order, so sums build up in result blocks that stay in VMEM between its steps.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Slopes, Summary
from hypdist.sharding.layout import Tree


def summarize(formula: Formula, queries: Queries, planes: Planes, ids: Array, interpret: Any) -> Summary:
    def kernel(queries: Queries, planes: Planes, ids: Array, *outs: Array) -> None:
        rows, out = _read(queries), Summary(*outs)

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            _write(out, Summary.empty(rows.time))

        _write(out, _read(out).merge(formula.summarize(rows, _read(planes), _read(ids))))

    grid = (len(queries.time), len(ids))
    queries, planes, ids = _as_matrices((queries, planes, ids))
    results = _result_like(Summary(queries.time, queries.time, queries.time), queries.time)
    summary = pl.pallas_call(
        kernel,
        results,
        grid=grid,
        in_specs=[_tiles(queries, 0), _tiles(planes, 1), _tiles(ids, 1)],
        out_specs=_tiles(results, 0),
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
    )(queries, planes, ids)
    return _as_vectors(summary)


def gradients(
    formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary, interpret: Any
) -> Gradients:
    def kernel(queries: Queries, planes: Planes, ids: Array, cotangent: Summary, *outs: Any) -> None:
        out = Gradients(*outs)
        found = formula.gradients(*_read((queries, planes, ids, cotangent)))
        row = pl.program_id(1)
        _accumulate(out.planes, found.planes, first=row == 0)
        d_rows = jax.tree.map(lambda ref: ref.at[row], out.rows)
        _accumulate(d_rows, found.rows, first=pl.program_id(0) == 0)

    grid = (len(ids), len(queries.time))
    queries, planes, ids, cotangent = _as_matrices((queries, planes, ids, cotangent))
    d_planes = Planes(planes.time, planes.space, planes.scale, planes.offset)
    results = _result_like(Gradients(Slopes(queries.time, queries.space), d_planes), queries.time)
    found = pl.pallas_call(
        kernel,
        results,
        grid=grid,
        in_specs=[_tiles(queries, 1), _tiles(planes, 0), _tiles(ids, 0), _tiles(cotangent, 1)],
        # Every class adds to every row, so the block's whole row gradient stays in VMEM.
        out_specs=Gradients(Slopes(pl.BlockSpec(), pl.BlockSpec()), _tiles(d_planes, 0)),  # type: ignore[arg-type]
        compiler_params=tpu.CompilerParams(dimension_semantics=("arbitrary", "arbitrary")),
        interpret=interpret,
    )(queries, planes, ids, cotangent)
    return _as_vectors(found)


def _result_like(tree: Tree, typed: Array) -> Tree:
    """Results with the shapes of `tree`, and the dtype and `shard_map` axes of `typed`."""
    axes = jax.typeof(typed).manual_axis_type
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, typed.dtype, manual_axis_type=axes), tree
    )


def _tiles(tree: Tree, grid_axis: int) -> Tree:
    """Block specs that step through each stack along one axis of the grid."""

    def index(*position: Array) -> tuple[Array, ...]:
        return position[grid_axis], jnp.int32(0), jnp.int32(0)

    return jax.tree.map(lambda leaf: pl.BlockSpec((None, *leaf.shape[1:]), index), tree)


# Mosaic's blocks need two axes, so a vector is passed as a matrix of one row. A real matrix's tile always
# has more rows than that, so a single row identifies a vector.


def _as_matrices(stacks: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, None] if leaf.ndim == 2 else leaf, stacks)


def _as_vectors(stacks: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, 0] if leaf.shape[1] == 1 else leaf, stacks)


def _read(refs: Tree) -> Tree:
    return jax.tree.map(
        lambda block: block[0] if len(block) == 1 else block, jax.tree.map(lambda ref: ref[...], refs)
    )


def _write(refs: object, values: object) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[...] = jnp.atleast_2d(value)


def _accumulate(refs: object, values: object, *, first: Array) -> None:
    pl.when(first)(lambda: _write(refs, values))
    pl.when(~first)(lambda: _write(refs, jax.tree.map(jnp.add, _read(refs), values)))
