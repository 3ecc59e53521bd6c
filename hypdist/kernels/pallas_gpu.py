"""The GPU kernels. This is the only module that uses Pallas's Triton back end, which JAX has deprecated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from hypdist.kernels.pallas import Pallas, load, result_like, store
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary
from hypdist.sharding.layout import Tree

PROGRAMS = 512
"""How many programs a forward launch aims for: a few for each multiprocessor."""


class Triton(Pallas):
    """Programs run in parallel and in no order; each loops over tiles with its sums in registers."""

    def width(self, dim: int) -> int:
        return max(16, pl.next_power_of_2(dim))

    def _call(
        self, kernel: Callable[..., None], grid: tuple[int, ...], results: Tree, **options: Any
    ) -> Callable[..., Tree]:
        warps = 8 if self.tile.rows * self.tile.classes >= 128 * 64 else 4
        params = triton.CompilerParams(num_warps=warps, num_stages=2)
        return pl.pallas_call(
            kernel, results, grid=grid, compiler_params=params, interpret=self.interpret, **options
        )

    def launch_summary(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        # A program takes one tile of rows and one share of the classes, so a small batch fills the GPU too.
        row_tiles, class_tiles = len(queries.time), len(ids)
        shares = min(class_tiles, pl.cdiv(PROGRAMS, row_tiles))

        def kernel(queries: Queries, planes: Planes, ids: Array, *out: Array) -> None:
            row, share = pl.program_id(0), pl.program_id(1)
            rows = load(queries, row)

            def visit(step: Array, summary: Summary) -> Summary:
                index = share + step * shares
                return summary.merge(formula.summarize(rows, load(planes, index), ids[index]))

            steps = lax.div(class_tiles - share + shares - 1, jnp.int32(shares))
            store(out, lax.fori_loop(jnp.int32(0), steps, visit, Summary.empty(rows.time)), (share, row))

        shape: Any = jax.ShapeDtypeStruct((shares, *queries.time.shape), queries.time.dtype)
        results = result_like(Summary(shape, shape, shape), queries.time)
        return self._call(kernel, (row_tiles, shares), results)(queries, planes, ids).merged()

    def launch_gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        # A program takes one tile of classes. All add to the rows' gradient, atomically: a second
        # kernel for it would evaluate every link a third time.
        row_tiles = len(queries.time)

        def kernel(
            _time: Array,
            _space: Array,
            queries: Queries,
            planes: Planes,
            ids: Array,
            cotangent: Summary,
            *outs: Any,
        ) -> None:
            out = Gradients(*outs)
            index = pl.program_id(0)
            classes, class_ids = load((planes, ids), index)

            def visit(step: Array, sums: Planes) -> Planes:
                row = lax.rem(step + index, jnp.int32(row_tiles))  # Staggered, so that few additions collide.
                gradients = formula.gradients(load(queries, row), classes, class_ids, load(cotangent, row))
                where = (row.astype(int),)  # The interpreter's atomics take only the default integer type.
                triton.atomic_add(out.time, where, gradients.time)
                triton.atomic_add(out.space, where, gradients.space)
                return jax.tree.map(jnp.add, sums, gradients.planes)

            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, classes.time.dtype), classes)
            store(out.planes, lax.fori_loop(jnp.int32(0), jnp.int32(row_tiles), visit, zeros), index)

        results = result_like(Gradients(queries.time, queries.space, planes), queries.time)
        sums = [jnp.zeros_like(leaf, queries.time.dtype) for leaf in (queries.time, queries.space)]
        call = self._call(kernel, (len(ids),), results, input_output_aliases={0: 0, 1: 1})
        return call(*sums, queries, planes, ids, cotangent)
