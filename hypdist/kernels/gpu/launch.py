"""One launch: every program folds a `Pass` over its share of the tiles.

All sums run along the streamed side, so they need no atomics, and results repeat bit for bit.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels import products
from hypdist.kernels.gpu import interpreter
from hypdist.kernels.gpu.configs import CHUNK, STRIP, Config
from hypdist.kernels.gpu.operands import Side, tiles_to_mask
from hypdist.kernels.gpu.rings import WARPGROUP, Copy, Ref, Ring, ring_for
from hypdist.kernels.gpu.tensor_cores import TensorCores, swizzled, tensor_cores
from hypdist.sharding.layout import vary, varying_axes

PROGRAMS = 512
"""How many programs a launch aims for: a few for each multiprocessor."""

Sums = dict[str, Array]
"""What a pass keeps for each held row: (held,) or (held, columns) each."""


class Tile(NamedTuple):
    """A tile, or a strip of a wide one. Every array is (held, STRIP), in registers."""

    products: Array
    rows: dict[str, Array]
    """The batch's vectors, spread over the tile."""
    classes: dict[str, Array]
    class_ids: Callable[[], Array]
    counted: Callable[[], Array] | None
    """Gives which logits count, unless all do."""

    def masked(self, values: Array, fill: float) -> Array:
        return values if self.counted is None else jnp.where(self.counted(), values, fill)


class Visited(NamedTuple):
    sums: Sums
    weights: tuple[Array, ...] = ()
    """Tiles to multiply by the streamed matrix, one for each of the pass's `gradients`."""
    decay: Array | None = None
    """A factor for each held row on what the first gradient has summed so far."""


class Pass(abc.ABC):
    """What a launch does with each tile of products."""

    holds_rows: ClassVar[bool]
    """Whether a program holds the batch's rows and streams classes, or the other way about."""

    @property
    def gradients(self) -> int:
        return 0

    @abc.abstractmethod
    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        """The sums before the first tile, given the held side's vectors."""

    @abc.abstractmethod
    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited: ...


class Results(NamedTuple):
    sums: Sums
    """Each has a first axis over the programs that shared the streamed side."""
    gradients: list[Array]
    """If the config is narrow: Σ weights @ streamed, (shares, held, dim) each."""
    written: list[Array]
    """If it is wide: the terms of the weights themselves, (held, streamed) each, with padding."""


_Carry = tuple[Sums, list[Array]]
"""From tile to tile: the pass's sums, and those of its gradients that are in registers."""


class _Inputs(NamedTuple):
    held: list[Ref]
    streamed: list[Ref]
    held_vectors: dict[str, Ref]
    streamed_vectors: Ref
    held_ids: list[Ref]
    streamed_ids: list[Ref]
    masked: Ref


class _Scratch(NamedTuple):
    streamed: Ref
    vectors: Ref
    held: Ref
    staging: Ref | None
    barriers: list[Ref]


def launch(work: Pass, config: Config, rows: Side, classes: Side, *, interpret: bool) -> Results:
    held, streamed = (rows, classes) if work.holds_rows else (classes, rows)
    count, dim = held.space.shape
    blocks, tiles = pl.cdiv(count, config.tile.rows), pl.cdiv(len(streamed.space), config.streamed)
    shares = _shares(blocks, tiles)
    held, streamed = held.padded(config.tile.rows), streamed.padded(shares * config.streamed)
    if work.holds_rows:
        masked = tiles_to_mask(held, streamed, config.held, STRIP)
    else:
        masked = tiles_to_mask(streamed, held, STRIP, config.held).T
    inputs = _Inputs(
        held.terms(config),
        streamed.terms(config),
        held.vectors,
        streamed.vectors_by_tile(config.streamed),
        list(held.ids.T),
        list(streamed.ids.T),
        masked,
    )
    cores = tensor_cores(config, interpret)
    kernel = _Kernel(work, config, cores, tuple(streamed.vectors), pl.cdiv(tiles, shares))
    found = vary(kernel.launch(inputs, blocks, shares), varying_axes((rows, classes)))
    return Results(
        {name: values[:, :count] for name, values in found.sums.items()},
        [values[:, :count, :dim] for values in found.gradients],
        found.written,
    )


def _shares(blocks: int, tiles: int) -> int:
    """How many programs divide the streamed side, so that a short held one fills the card too."""
    wanted = max(1, min(tiles // 4, pl.cdiv(PROGRAMS, blocks)))
    return pl.cdiv(tiles, pl.cdiv(tiles, wanted))  # Without a share that is all padding.


@dataclasses.dataclass(frozen=True)
class _Kernel:
    work: Pass
    config: Config
    cores: TensorCores
    vector_names: tuple[str, ...]
    """Of the streamed side."""
    tiles: int
    """How many each program visits."""

    @property
    def writes(self) -> bool:
        return bool(self.work.gradients) and not self.config.narrow

    def launch(self, inputs: _Inputs, blocks: int, shares: int) -> Results:
        config = self.config
        results, scratch = self._results(inputs, shares), self._scratch(inputs)
        structure = jax.tree.structure((inputs, results, scratch))
        threads = {"num_threads": config.warpgroups + 1, "thread_name": WARPGROUP}
        found = plgpu.kernel(
            lambda *refs: self._program(*jax.tree.unflatten(structure, refs)),
            out_type=jax.tree.leaves(results),
            scratch_types=jax.tree.leaves(scratch),
            grid=(shares, blocks),  # Programs that start together stream the same tiles, from the L2 cache.
            grid_names=("share", "block"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=interpreter.parameters() if self.cores.interpret else None,
            **(threads if config.warpgroups > 1 else {}),
        )(*jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(results), found)

    def _results(self, inputs: _Inputs, shares: int) -> Any:
        config, count = self.config, len(inputs.held[0])
        vectors = {name: jax.ShapeDtypeStruct((config.held,), jnp.float32) for name in inputs.held_vectors}
        sums = jax.eval_shape(lambda vectors: self.work.start(self.cores, vectors), vectors)
        gradient = jax.ShapeDtypeStruct((shares, count, config.width), jnp.float32)
        term = jax.ShapeDtypeStruct((count, len(inputs.streamed[0])), jnp.bfloat16)
        return Results(
            jax.tree.map(lambda one: jax.ShapeDtypeStruct((shares, count, *one.shape[1:]), one.dtype), sums),
            [gradient] * self.work.gradients if config.narrow else [],  # type: ignore[list-item]
            [term] * config.terms if self.writes else [],  # type: ignore[list-item]
        )

    def _scratch(self, inputs: _Inputs) -> _Scratch:
        config, stages = self.config, self.config.stages(bool(self.work.gradients))
        columns, groups, terms = config.width // config.chunks, config.warpgroups, config.terms
        staged = config.staged_strips if self.work.gradients else 0
        copies = 1 + terms + (0 if config.narrow else groups * terms)
        return _Scratch(
            swizzled(stages, terms, config.streamed, columns),
            plgpu.SMEM((stages, *inputs.streamed_vectors.shape[1:]), jnp.float32),
            swizzled(1 if config.narrow else stages, groups, terms, config.held, columns),
            swizzled(groups, staged, terms, config.held, STRIP) if staged else None,
            ring_for(config).scratch(stages, copies, groups),
        )

    def _program(self, inputs: _Inputs, outputs: Results, scratch: _Scratch) -> None:
        config = self.config
        first_tile = lax.axis_index("share") * self.tiles
        first_group = lax.axis_index("block") * config.warpgroups

        def copies(step: Array, slot: Array) -> list[Copy]:
            tile = first_tile + lax.div(step, jnp.int32(config.chunks))
            chunk = lax.rem(step, jnp.int32(config.chunks))
            columns = slice(None) if config.narrow else _span(chunk, CHUNK)
            is_last = None if config.narrow else chunk == config.chunks - 1
            found = [Copy(inputs.streamed_vectors.at[tile], scratch.vectors.at[slot], is_last)]
            for index, term in enumerate(inputs.streamed):
                source = term.at[_span(tile, config.streamed), columns]
                found.append(Copy(source, scratch.streamed.at[slot, index]))
            if not config.narrow:
                for group in range(config.warpgroups):
                    for index, term in enumerate(inputs.held):
                        source = term.at[_span(first_group + group, config.held), columns]
                        found.append(Copy(source, scratch.held.at[slot, group, index]))
            return found

        steps, stages = self.tiles * config.chunks, config.stages(bool(self.work.gradients))
        ring = ring_for(config)(stages, steps, copies, scratch.barriers, config.warpgroups)
        ring.run(lambda group: self._warpgroup(inputs, outputs, scratch, ring, group))

    def _warpgroup(
        self, inputs: _Inputs, outputs: Results, scratch: _Scratch, ring: Ring, group: Array | int
    ) -> None:
        config, cores = self.config, self.cores
        share, place = lax.axis_index("share"), lax.axis_index("block") * config.warpgroups + group
        mine = _span(place, config.held)
        held_vectors = {name: self._vector(ref.at[mine], 0) for name, ref in inputs.held_vectors.items()}
        if config.narrow:
            # Not in registers: there ptxas 13.0 overwrites a wgmma's operands, which the next tile needs.
            for index, term in enumerate(inputs.held):
                scratch.held[0, group, index] = plgpu.load(
                    term.at[mine], layout=cores.layout, optimized=False
                )
            cores.publish()

        def operands(step: Array) -> tuple[Ref, Ref]:
            slot = ring.slot(step)
            return scratch.held.at[0 if config.narrow else slot, group], scratch.streamed.at[slot]

        def one_strip(
            strip: int, tile: Array, slot: Array, found: Array, needs_mask: Array, carry: _Carry
        ) -> _Carry:
            (sums, gradients), number = carry, tile * config.strips + strip
            theirs, columns = _span(number, STRIP), slice(strip * STRIP, (strip + 1) * STRIP)
            ids = [ref.at[mine] for ref in inputs.held_ids], [ref.at[theirs] for ref in inputs.streamed_ids]
            vectors = [scratch.vectors.at[slot, index, columns] for index in range(len(self.vector_names))]

            def visit(masked: bool) -> tuple[Sums, list[list[Array]], Array | None]:
                visited = self.work.visit(
                    cores, self._tile(found[:, columns], held_vectors, vectors, ids, masked), sums
                )
                return (
                    visited.sums,
                    [products.split(one, config.terms) for one in visited.weights],
                    visited.decay,
                )

            sums, weights, decay = lax.cond(needs_mask, lambda: visit(True), lambda: visit(False))
            staging = None
            if scratch.staging is not None:
                staging = scratch.staging.at[group, lax.rem(number, jnp.int32(config.staged_strips))]
            if self.writes:
                cores.write(weights[0], [term.at[mine, theirs] for term in outputs.written], staging)
                return sums, []
            if decay is not None:
                gradients = [gradients[0] * cores.spread(decay, 0, config.width), *gradients[1:]]
            pairs = zip(gradients, weights, strict=True)
            return sums, [
                cores.add_product(total, one, scratch.streamed.at[slot], staging) for total, one in pairs
            ]

        def one_tile(index: Array, carry: _Carry) -> _Carry:
            tile, last_step = share * self.tiles + index, (index + 1) * config.chunks - 1
            # Read first, so that they arrive while the tensor cores work.
            needs_mask = [
                inputs.masked[place, tile * config.strips + strip] != 0 for strip in range(config.strips)
            ]
            found = cores.product(ring, index * config.chunks, operands)
            for strip in range(config.strips):
                carry = one_strip(strip, tile, ring.slot(last_step), found, needs_mask[strip], carry)
            ring.release(last_step)
            return carry

        start = self.work.start(cores, held_vectors), [cores.full(0, config.width) for _ in outputs.gradients]
        found = lax.fori_loop(jnp.int32(0), jnp.int32(self.tiles), one_tile, start)
        for output, value in zip(jax.tree.leaves(outputs[:2]), jax.tree.leaves(found), strict=True):
            output[share, mine] = value
        if self.writes:
            cores.finish_writing()

    def _vector(self, ref: Ref, axis: int) -> Array:
        """Loads one that runs along this axis of a tile."""
        return plgpu.load(ref, layout=self.cores.layout.reduce(1 - axis), optimized=False)

    def _tile(
        self,
        found: Array,
        held_vectors: dict[str, Array],
        vectors: list[Ref],
        ids: tuple[list[Ref], list[Ref]],
        masked: bool,
    ) -> Tile:
        spread = self.cores.spread
        row_axis, class_axis = (0, 1) if self.work.holds_rows else (1, 0)
        held = {name: spread(vector, 0) for name, vector in held_vectors.items()}
        named = zip(self.vector_names, vectors, strict=True)
        streamed = {name: spread(self._vector(ref, 1), 1) for name, ref in named}

        def class_ids() -> Array:
            return spread(self._vector(ids[class_axis][0], class_axis), class_axis)

        def counted() -> Array:
            own = class_ids()
            others = (spread(self._vector(left_out, row_axis), row_axis) for left_out in ids[row_axis])
            return functools.reduce(jnp.logical_and, (own != other for other in others), own >= 0)

        rows, classes = (held, streamed) if self.work.holds_rows else (streamed, held)
        return Tile(found, rows, classes, class_ids, counted if masked else None)


def _span(index: Array | int, size: int) -> pl.Slice | slice:
    return pl.ds(index * size, size)
