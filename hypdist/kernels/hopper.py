"""The Mosaic GPU kernels, for Hopper cards and JAX 0.11.2 or newer.

A program holds 64 rows of the batch and streams classes past them, or the other way about. Either way its
sums run along what it streams, so they need neither atomics nor another warp, and results repeat bit for bit.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels import hopper_interpreter, products
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import stack, stack_cotangent, stack_queries
from hypdist.kernels.hopper_pipeline import CHUNK, HELD, Pipeline, Ref, Span, buffer, is_narrow
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary
from hypdist.sharding.layout import Tree, round_up, vary, varying_axes

PROGRAMS = 512
"""How many programs a launch aims for: a few for each multiprocessor."""


@dataclasses.dataclass(frozen=True)
class _InRegisters(Formula):
    """A tile whose first axis is the held side. Mosaic broadcasts nothing by itself."""

    size: int = 0
    rows_held: bool = True

    def _spread(self, vector: Array, held: bool) -> Array:
        spread = lax.broadcast_in_dim(vector, (HELD, self.size), (0 if held else 1,))
        return plgpu.layout_cast(spread, plgpu.Layout.WGMMA)

    def of_rows(self, vector: Array) -> Array:
        return self._spread(vector, self.rows_held)

    def of_classes(self, vector: Array) -> Array:
        return self._spread(vector, not self.rows_held)

    @property
    def row_axis(self) -> int:
        return 0 if self.rows_held else 1


class _Side(NamedTuple):
    """The batch or the classes, padded."""

    space: Array  # (terms, count, width) bfloat16
    vectors: tuple[Any, Any]
    """The other arguments of the `Formula`, with no `space`."""


class _Tile(NamedTuple):
    formula: Formula
    arguments: tuple[Any, ...]
    """Those of `Formula.summarize` or `Formula.pull_back`."""
    emit: Callable[[Array], None]
    """Takes the gradient of X · W. See `Hopper._launch`."""


@dataclasses.dataclass(frozen=True)
class Hopper(Backend):
    size: int = 64
    """How much of the streamed side is in a tile: 64 or 128."""
    interpret: bool = False

    @property
    def tracks_varying_axes(self) -> bool:
        return not self.interpret

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        def visit(tile: _Tile, summary: Summary) -> Summary:
            return summary.merge(tile.formula.summarize(*tile.arguments))

        rows, classes = self._sides(formula, queries, planes, ids, None)
        parts, _ = self._launch(formula, rows, classes, True, Summary.empty, visit, emits=False)
        return jax.tree.map(lambda part: part[: len(queries.time)], parts.merged())

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        def of_classes(tile: _Tile, sums: Planes) -> Planes:
            d_a, of_planes = tile.formula.pull_back(*tile.arguments)
            sums = jax.tree.map(jnp.add, sums, of_planes())
            tile.emit(d_a)
            return sums

        def of_rows(tile: _Tile, d_time: Array) -> Array:
            d_a, _ = tile.formula.pull_back(*tile.arguments)
            d_time += tile.formula.sum_classes(tile.arguments[1].time, d_a)
            tile.emit(d_a)
            return d_time

        def no_gradient(zeros: Array) -> Planes:
            return Planes(zeros, None, zeros, zeros)  # type: ignore[arg-type]

        rows, classes = self._sides(formula, queries, planes, ids, cotangent)
        (batch, dim), count = queries.space.shape, len(ids)
        parts, emitted = self._launch(formula, rows, classes, False, no_gradient, of_classes)
        if is_narrow(dim, len(rows.space)):
            # A second launch evaluates each link again, so that no tile leaves the chip.
            d_time, d_x = (
                part.sum(0) for part in self._launch(formula, rows, classes, True, lambda z: z, of_rows)
            )
            d_w = emitted.sum(0)
        else:
            # A wide gradient does not fit in registers, and its products far outweigh a tile's bytes.
            d_time = jnp.sum(emitted.astype(jnp.float32) * classes.vectors[0].time[:, None], axis=(0, 1))
            d_x = products.product_of_terms([*emitted], [*classes.space], (0, 0), jnp.float32)
            d_w = products.product_of_terms([*emitted], [*rows.space], (1, 0), jnp.float32)
        d_planes = jax.tree.map(lambda part: part.sum(0)[:count], parts)._replace(space=d_w[:count, :dim])
        return Gradients(d_time[:batch], d_x[:batch, :dim], d_planes)

    def _shares(self, held: int, streamed: int) -> int:
        """How many programs divide the streamed side, so that a short held one fills the card too."""
        tiles, wanted = pl.cdiv(streamed, self.size), pl.cdiv(PROGRAMS, pl.cdiv(held, HELD))
        return 1 << (max(1, min(tiles // 4, wanted)).bit_length() - 1)

    def _sides(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary | None
    ) -> tuple[_Side, _Side]:
        (batch, dim), count = queries.space.shape, len(ids)
        rows, classes = (
            round_up(n, self.size * self._shares(m, n)) for n, m in ((batch, count), (count, batch))
        )
        queries, cotangent = stack_queries(queries, rows), cotangent and stack_cotangent(cotangent, rows)
        stacks = queries, cotangent, stack(planes, classes), stack(ids, classes, -1)
        queries, cotangent, planes, ids = jax.tree.map(lambda leaf: leaf[0], stacks)

        def side(whole: Queries | Planes, further: Summary | Array | None) -> _Side:
            space = jnp.pad(whole.space, [(0, 0), (0, -dim % CHUNK)])
            terms = jnp.stack(products.split(space, products.TERMS[formula.precision]))
            return _Side(terms, (whole._replace(space=None), further))  # type: ignore[arg-type]

        return side(queries, cotangent), side(planes, ids)

    def _launch(
        self,
        formula: Formula,
        rows: _Side,
        classes: _Side,
        rows_held: bool,
        empty: Callable[[Array], Tree],
        visit: Callable[[_Tile, Tree], Tree],
        emits: bool = True,
    ) -> tuple[Tree, Array]:
        """The sums of `visit`, (shares, held) each, from `empty(zeros)` on; and what came of its tiles.

        Narrow, that is their product with the streamed side, (shares, held, width). Otherwise it is the tiles
        themselves, (terms, held, streamed).
        """
        held, streamed = (rows, classes) if rows_held else (classes, rows)
        (terms, count, width), length = held.space.shape, streamed.space.shape[1]
        shares = math.gcd(self._shares(count, length), length // self.size)
        pipeline = Pipeline(terms, width, self.size, length // self.size // shares)
        fields = {field.name: getattr(formula, field.name) for field in dataclasses.fields(Formula)}
        formula = _InRegisters(**fields, size=self.size, rows_held=rows_held)
        vectors, structure = jax.tree.flatten((held.vectors, streamed.vectors))
        sums: Any = jax.tree.structure(jax.eval_shape(empty, jax.ShapeDtypeStruct((HELD,), jnp.float32)))
        results = [jax.ShapeDtypeStruct((shares, count), jnp.float32)] * sums.num_leaves
        multiplies, writes = emits and pipeline.narrow, emits and not pipeline.narrow
        results += [jax.ShapeDtypeStruct((shares, count, width), jnp.float32)] * multiplies
        results += [jax.ShapeDtypeStruct((terms, count, length), jnp.bfloat16)] * writes

        def kernel(held: Ref, streamed: Ref, *refs: Ref) -> None:
            inputs, outputs = refs[: len(vectors)], refs[len(vectors) :][: len(results)]
            scratch = refs[len(vectors) + len(results) :]
            held_vectors, streamed_vectors = jax.tree.unflatten(structure, inputs)
            share, start = lax.axis_index("share"), lax.axis_index("held") * HELD
            mine, layout = pl.ds(start, HELD), plgpu.Layout.WGMMA.reduce(1)
            own = _load(held_vectors, mine, layout)

            def program(total: Ref = None) -> None:
                def one_tile(span: Span, spatial: Array, tile: Ref, carry: Tree) -> Tree:
                    other = _load(streamed_vectors, span, plgpu.Layout.WGMMA.reduce(0))
                    (queries, cotangent), (planes, ids) = (own, other) if rows_held else (other, own)
                    arguments = queries, planes, ids, *([] if cotangent is None else [cotangent]), spatial

                    def emit(d_a: Array) -> None:
                        if multiplies:
                            pipeline.add_product(total, d_a, tile)
                        else:
                            _write(products.split(d_a, terms), scratch[-1], outputs[-1], mine, span)

                    return visit(_Tile(formula, arguments, emit), carry)

                carry = jax.tree.map(
                    lambda one: plgpu.layout_cast(one, layout), empty(jnp.zeros(HELD, jnp.float32))
                )
                carry = pipeline.run(
                    held, streamed, (start, share * (length // shares)), scratch[:4], one_tile, carry
                )
                values = jax.tree.leaves(carry) + ([total[...]] if multiplies else [])
                for output, value in zip(outputs, values, strict=False):
                    output[share, mine] = value
                if writes:
                    plgpu.wait_smem_to_gmem(0)

            pl.run_scoped(program, plgpu.ACC((HELD, width), jnp.float32)) if multiplies else program()

        found = plgpu.kernel(
            kernel,
            out_type=results,
            scratch_types=pipeline.scratch() + [buffer(terms, HELD, self.size)] * writes,
            grid=(count // HELD, shares),
            grid_names=("held", "share"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=hopper_interpreter.parameters() if self.interpret else None,
        )(held.space, streamed.space, *vectors)
        found = vary(found, varying_axes(rows))
        return jax.tree.unflatten(sums, found[: sums.num_leaves]), found[-1]


def _load(refs: Tree, span: Span, layout: object) -> Tree:
    return jax.tree.map(lambda ref: plgpu.load(ref.at[span], layout=layout, optimized=False), refs)


def _write(terms: list[Array], staging: Ref, output: Ref, *spans: Span) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The tile before has left.
    for index, term in enumerate(terms):
        staging[index] = term
    plgpu.commit_smem()
    for index in range(len(terms)):
        plgpu.copy_smem_to_gmem(staging.at[index], output.at[index, *spans])
