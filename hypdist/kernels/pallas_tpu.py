"""The TPU kernels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from hypdist.kernels.pallas import Pallas, load, result_like, store
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary
from hypdist.sharding.layout import Tree


class Mosaic(Pallas):
    """The grid runs in order, so sums build up in result blocks that stay in VMEM between its steps."""

    def launch_summary(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        def kernel(queries: Queries, planes: Planes, ids: Array, *outs: Array) -> None:
            rows, out = _read(queries), Summary(*outs)

            @pl.when(pl.program_id(1) == 0)
            def _() -> None:
                _write(out, Summary.empty(rows.time))

            _write(out, _read(out).merge(formula.summarize(rows, _read(planes), _read(ids))))

        grid = (len(queries.time), len(ids))
        queries, planes, ids = _as_matrices((queries, planes, ids))
        results = result_like(Summary(queries.time, queries.time, queries.time), queries.time)
        summary = pl.pallas_call(
            kernel,
            results,
            grid=grid,
            in_specs=[_tiles(queries, 0), _tiles(planes, 1), _tiles(ids, 1)],
            out_specs=_tiles(results, 0),
            compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
            interpret=self.interpret,
        )(queries, planes, ids)
        return _as_vectors(summary)

    def launch_gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        def kernel(queries: Queries, planes: Planes, ids: Array, cotangent: Summary, *outs: Any) -> None:
            out = Gradients(*outs)
            gradients = formula.gradients(*_read((queries, planes, ids, cotangent)))
            row = pl.program_id(1)
            _accumulate(out.planes, gradients.planes, first=row == 0)
            d_rows = (out.time.at[row], out.space.at[row])
            _accumulate(d_rows, (gradients.time, gradients.space), first=pl.program_id(0) == 0)

        grid = (len(ids), len(queries.time))
        queries, planes, ids, cotangent = _as_matrices((queries, planes, ids, cotangent))
        results = result_like(Gradients(queries.time, queries.space, planes), queries.time)
        gradients = pl.pallas_call(
            kernel,
            results,
            grid=grid,
            in_specs=[_tiles(queries, 1), _tiles(planes, 0), _tiles(ids, 0), _tiles(cotangent, 1)],
            # Every class adds to every row, so the block's whole row gradient stays in VMEM.
            out_specs=Gradients(pl.BlockSpec(), pl.BlockSpec(), _tiles(planes, 0)),  # type: ignore[arg-type]
            compiler_params=tpu.CompilerParams(dimension_semantics=("arbitrary", "arbitrary")),
            interpret=self.interpret,
        )(queries, planes, ids, cotangent)
        return _as_vectors(gradients)


def _tiles(tree: Tree, grid_axis: int) -> Tree:
    """Block specs that step through each stack along one axis of the grid."""

    def index(*position: Array) -> tuple[Array, ...]:
        return position[grid_axis], jnp.int32(0), jnp.int32(0)

    return jax.tree.map(lambda leaf: pl.BlockSpec((None, *leaf.shape[1:]), index), tree)


# Mosaic's blocks have two axes, so a vector travels as one row. No tile has a single row of its own.


def _as_matrices(stacks: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, None] if leaf.ndim == 2 else leaf, stacks)


def _as_vectors(stacks: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, 0] if leaf.shape[1] == 1 else leaf, stacks)


def _read(refs: Tree) -> Tree:
    return jax.tree.map(lambda block: block[0] if len(block) == 1 else block, load(refs))


def _write(refs: object, values: object) -> None:
    store(refs, jax.tree.map(jnp.atleast_2d, values))


def _accumulate(refs: object, values: object, *, first: Array) -> None:
    pl.when(first)(lambda: _write(refs, values))
    pl.when(~first)(lambda: _write(refs, jax.tree.map(jnp.add, _read(refs), values)))
