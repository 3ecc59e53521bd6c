"""What runs on the card: one program's loop over its tiles."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels import products
from hypdist.kernels.gpu.interface import Pass, Sums, Tile
from hypdist.kernels.gpu.rings import Copy, Ref, Ring, ring_for
from hypdist.kernels.gpu.tensor_cores import TensorCores
from hypdist.kernels.gpu.tilings import CHUNK, STRIP


class Operands(NamedTuple):
    """The kernel's inputs, in the device's memory. Each matrix is a list of bfloat16 terms."""

    held: list[Ref]
    streamed: list[Ref]
    held_vectors: dict[str, Ref]
    streamed_vectors: Ref
    held_ids: list[Ref]
    streamed_ids: list[Ref]
    masked: Ref
    """For each warpgroup and strip, whether it needs a mask."""


class Results(NamedTuple):
    sums: Sums
    """Each has a first axis over the programs that shared the streamed side."""
    gradients: list[Array]
    """If the tiling is narrow: Σ weights @ streamed, (shares, held, dim) each."""
    written: list[Array]
    """If it is wide: the terms of the weights themselves, (held, streamed) each, with padding."""


class Scratch(NamedTuple):
    """A program's buffers in shared memory."""

    streamed: Ref
    vectors: Ref
    held: Ref
    staging: Ref | None
    """Where `Visited.weights` wait to be multiplied or written out: see `Tiling.staged_strips`."""
    barriers: list[Ref]


_Carry = tuple[Sums, list[Array]]
"""From tile to tile: the pass's sums, and those of its gradients that are in registers."""


@dataclasses.dataclass(frozen=True)
class Program:
    """The kernel's body. It starts the copies into shared memory, and runs each warpgroup's loop."""

    work: Pass
    cores: TensorCores
    vector_names: tuple[str, ...]
    """The names of the streamed side's vectors, in the order of `Operands.streamed_vectors`."""
    tiles: int
    """How many tiles one program visits."""

    @property
    def writes(self) -> bool:
        """Whether the pass's weights are written out, rather than multiplied here."""
        return bool(self.work.gradients) and not self.cores.tiling.narrow

    @property
    def stages(self) -> int:
        return self.cores.tiling.stages(bool(self.work.gradients))

    def __call__(self, operands: Operands, results: Results, scratch: Scratch) -> None:
        tiling = self.cores.tiling
        first_tile = lax.axis_index("share") * self.tiles
        first_group = lax.axis_index("block") * tiling.warpgroups

        def copies(step: Array, slot: Array) -> list[Copy]:
            tile = first_tile + lax.div(step, jnp.int32(tiling.chunks))
            chunk = lax.rem(step, jnp.int32(tiling.chunks))
            columns = slice(None) if tiling.narrow else _span(chunk, CHUNK)
            # The vectors are read once the product is whole, from the slot of the tile's last step.
            is_last = None if tiling.narrow else chunk == tiling.chunks - 1
            needed = [Copy(operands.streamed_vectors.at[tile], scratch.vectors.at[slot], is_last)]
            for index, term in enumerate(operands.streamed):
                source = term.at[_span(tile, tiling.streamed), columns]
                needed.append(Copy(source, scratch.streamed.at[slot, index]))
            if not tiling.narrow:
                for group in range(tiling.warpgroups):
                    for index, term in enumerate(operands.held):
                        source = term.at[_span(first_group + group, tiling.held), columns]
                        needed.append(Copy(source, scratch.held.at[slot, group, index]))
            return needed

        ring = ring_for(tiling)(
            self.stages, self.tiles * tiling.chunks, copies, scratch.barriers, tiling.warpgroups
        )
        ring.run(lambda group: _Warpgroup(self, operands, results, scratch, ring, group).run())


class _Warpgroup:
    """The work of one computing warpgroup, which holds rows of its own and visits the program's tiles."""

    def __init__(
        self,
        program: Program,
        operands: Operands,
        results: Results,
        scratch: Scratch,
        ring: Ring,
        group: Array | int,
    ) -> None:
        self.program, self.cores, self.tiling = program, program.cores, program.cores.tiling
        self.operands, self.results, self.scratch = operands, results, scratch
        self.ring, self.group = ring, group
        self.share = lax.axis_index("share")
        self.place = lax.axis_index("block") * self.tiling.warpgroups + group
        """This warpgroup's index along the held side, counted over all programs."""
        self.mine = _span(self.place, self.tiling.held)
        self.vectors = {name: self._load(ref.at[self.mine], 0) for name, ref in operands.held_vectors.items()}

    def run(self) -> None:
        cores = self.cores
        if self.tiling.narrow:
            # Load the held rows once, into shared memory. They cannot stay in registers: ptxas 13.0
            # overwrites a wgmma's operands there, and the next tile needs them again.
            for index, term in enumerate(self.operands.held):
                rows = plgpu.load(term.at[self.mine], layout=cores.layout, optimized=False)
                self.scratch.held[0, self.group, index] = rows
            cores.publish()
        gradients = [cores.full(0, self.tiling.width) for _ in self.results.gradients]
        carry = self.program.work.start(cores, self.vectors), gradients
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(self.program.tiles), self._one_tile, carry)
        outputs = jax.tree.leaves((self.results.sums, self.results.gradients))
        for output, value in zip(outputs, jax.tree.leaves(carry), strict=True):
            output[self.share, self.mine] = value
        if self.program.writes:
            cores.finish_writing()

    def _one_tile(self, index: Array, carry: _Carry) -> _Carry:
        tiling, ring = self.tiling, self.ring
        first_strip = (self.share * self.program.tiles + index) * tiling.strips
        last_step = (index + 1) * tiling.chunks - 1
        # Read first, so that they arrive while the tensor cores work.
        needs_mask = [
            self.operands.masked[self.place, first_strip + strip] != 0 for strip in range(tiling.strips)
        ]
        product = self.cores.product(ring, index * tiling.chunks, self._matrices)
        for strip in range(tiling.strips):
            columns = slice(strip * STRIP, (strip + 1) * STRIP)
            number = first_strip + strip
            part = _Strip(number, _span(number, STRIP), ring.slot(last_step), columns, product)
            carry = self._one_strip(part, needs_mask[strip], carry)
        ring.release(last_step)
        return carry

    def _matrices(self, step: Array) -> tuple[Ref, Ref]:
        slot = self.ring.slot(step)
        held = self.scratch.held.at[0 if self.tiling.narrow else slot, self.group]
        return held, self.scratch.streamed.at[slot]

    def _one_strip(self, strip: _Strip, needs_mask: Array, carry: _Carry) -> _Carry:
        cores, tiling, (sums, gradients) = self.cores, self.tiling, carry

        def visit(masked: bool) -> tuple[Sums, list[list[Array]], Array | None]:
            visited = self.program.work.visit(cores, self._tile(strip, masked), sums)
            return visited.sums, [products.split(one, tiling.terms) for one in visited.weights], visited.decay

        sums, weights, decay = lax.cond(needs_mask, lambda: visit(True), lambda: visit(False))
        staging = None
        if self.scratch.staging is not None:
            staging = self.scratch.staging.at[
                self.group, lax.rem(strip.number, jnp.int32(tiling.staged_strips))
            ]
        if self.program.writes:
            targets = [term.at[self.mine, strip.span] for term in self.results.written]
            cores.write(weights[0], targets, staging)
            return sums, []
        if decay is not None:
            gradients = [gradients[0] * cores.spread(decay, 0, tiling.width), *gradients[1:]]
        assert not gradients or tiling.strips == 1, "the weights must span the whole streamed tile"
        streamed = self.scratch.streamed.at[strip.slot]
        pairs = zip(gradients, weights, strict=True)
        return sums, [cores.add_product(total, one, streamed, staging) for total, one in pairs]

    def _tile(self, strip: _Strip, masked: bool) -> Tile:
        spread = self.cores.spread
        held = {name: spread(vector, 0) for name, vector in self.vectors.items()}
        streamed = {
            name: spread(self._load(self.scratch.vectors.at[strip.slot, index, strip.columns], 1), 1)
            for index, name in enumerate(self.program.vector_names)
        }
        row_axis, class_axis = (0, 1) if self.program.work.holds_rows else (1, 0)

        def ids(axis: int) -> list[Array]:
            """Each column of `Side.ids` for the side along this axis, spread over the tile.

            Few tiles need them, so they are read straight from the device's memory.
            """
            refs = self.operands.streamed_ids if axis else self.operands.held_ids
            span = strip.span if axis else self.mine
            return [spread(self._load(ref.at[span], axis), axis) for ref in refs]

        def counted() -> Array:
            (own,) = ids(class_axis)
            return functools.reduce(
                jnp.logical_and, (own != left_out for left_out in ids(row_axis)), own >= 0
            )

        rows, classes = (held, streamed) if row_axis == 0 else (streamed, held)
        part = strip.product[:, strip.columns]
        return Tile(part, rows, classes, lambda: ids(class_axis)[0], counted if masked else None)

    def _load(self, ref: Ref, axis: int) -> Array:
        """A vector that runs along this axis of a tile."""
        return plgpu.load(ref, layout=self.cores.layout.reduce(1 - axis), optimized=False)


class _Strip(NamedTuple):
    """`STRIP` columns of a tile of products, and where their operands are."""

    number: Array
    """The strip's index along the whole streamed side."""
    span: pl.Slice | slice
    """Its rows of that side. Computing this inside the mask's `lax.cond` makes an A100 spill at dim 128."""
    slot: Array
    """The ring's slot that has its tile's vectors."""
    columns: slice
    """Its columns of `product`."""
    product: Array
    """The products of the whole tile."""


def _span(index: Array | int, size: int) -> pl.Slice | slice:
    return pl.ds(index * size, size)
