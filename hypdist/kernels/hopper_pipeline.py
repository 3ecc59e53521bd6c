"""One Mosaic GPU program: it holds 64 rows of one matrix, and multiplies them by tile after tile of another.

Tiles arrive by TMA in a ring of buffers, some steps ahead of their turn. The products are wgmma's, from
shared memory into registers, where they stay.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels import products

HELD = 64
"""The rows of one wgmma."""

CHUNK = 64
"""The bfloat16 columns in one swizzled line of 128 bytes. Wider operands come this many at a time."""

Carry = TypeVar("Carry")
Span = slice | pl.Slice
Ref = Any


def is_narrow(dim: int, terms: int) -> bool:
    """Whether the operands are whole in shared memory, and a gradient fits in registers beside a tile."""
    return dim <= (128 if terms < 3 else 64)


def buffer(*shape: int) -> object:
    """Shared memory in the arrangement that wgmma reads."""
    transforms = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    terms: int
    width: int
    size: int
    """The rows of a streamed tile."""
    tiles: int
    """How many of them a program visits."""

    @property
    def narrow(self) -> bool:
        return is_narrow(self.width, self.terms)

    @property
    def _chunks(self) -> int:
        return 1 if self.narrow else self.width // CHUNK

    @property
    def _stages(self) -> int:
        # Shallow rings leave room for several programs on a multiprocessor, which hide each other's waits.
        return 2 if self.narrow or self.terms > 1 else 4

    def scratch(self) -> list[object]:
        columns, stages = self.width // self._chunks, self._stages
        return [
            buffer(1 if self.narrow else stages, self.terms, HELD, columns),
            buffer(stages, self.terms, self.size, columns),
            plgpu.Barrier(num_arrivals=self.terms * (1 if self.narrow else 2), num_barriers=stages),
            plgpu.Barrier(num_arrivals=self.terms),
        ]

    def run(
        self,
        held: Ref,
        streamed: Ref,
        origin: tuple[Array, Array],
        scratch: tuple[Ref, ...],
        visit: Callable[[Span, Array, Ref, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Folds `visit(the tile's rows, held @ tileᵀ, the tile if it is narrow, carry)` over the tiles.

        The operands are (terms, rows, width), and `origin` has the program's first row in each.
        """
        (left, right, arrived, held_arrived), (held_start, start) = scratch, origin
        chunks, stages, steps = self._chunks, self._stages, self.tiles * self._chunks
        own = pl.ds(held_start, HELD)

        def fetch(step: Array | int) -> None:
            tile, chunk, slot = _div(step, chunks), _rem(step, chunks), _rem(step, stages)
            rows = pl.ds(start + tile * self.size, self.size)
            columns = slice(None) if self.narrow else pl.ds(chunk * CHUNK, CHUNK)
            for term in range(self.terms):
                plgpu.copy_gmem_to_smem(
                    streamed.at[term, rows, columns], right.at[slot, term], arrived.at[slot]
                )
                if not self.narrow:
                    plgpu.copy_gmem_to_smem(
                        held.at[term, own, columns], left.at[slot, term], arrived.at[slot]
                    )

        def refill(step: Array) -> None:
            pl.when(step + stages < steps)(lambda: fetch(step + stages))

        def multiply(total: Ref, step: Array) -> None:
            plgpu.barrier_wait(arrived.at[slot := _rem(step, stages)])
            for i, j in products.pairs(self.terms):
                plgpu.wgmma(
                    total, left.at[0 if self.narrow else slot, i], right.at[slot, j].transpose((1, 0))
                )

        def one_tile(tile: Array, carry: Carry) -> Carry:
            def product(total: Ref) -> Array:
                def one_chunk(chunk: Array, _: None) -> None:
                    multiply(total, tile * chunks + chunk)
                    plgpu.wgmma_wait(0)
                    refill(tile * chunks + chunk)

                multiply(total, tile) if self.narrow else loop(chunks, one_chunk, None)
                return total[...]

            spatial = pl.run_scoped(product, plgpu.ACC((HELD, self.size), jnp.float32))
            rows = pl.ds(start + tile * self.size, self.size)
            carry = visit(rows, spatial, right.at[_rem(tile, stages)] if self.narrow else None, carry)
            if self.narrow:
                refill(tile)
            return carry

        for term in range(self.terms) if self.narrow else ():
            plgpu.copy_gmem_to_smem(held.at[term, own], left.at[0, term], held_arrived)
        for step in range(min(stages, steps)):
            fetch(step)
        if self.narrow:
            plgpu.barrier_wait(held_arrived)
        return loop(self.tiles, one_tile, carry)

    def add_product(self, total: Ref, tile: Array, streamed: Ref) -> None:
        """total += tile @ streamed, with `tile` split into terms in its registers."""
        parts = products.split(tile, self.terms)
        for i, j in products.pairs(self.terms):
            plgpu.wgmma(total, parts[i], streamed.at[j])
        plgpu.wgmma_wait(0)  # The buffer is about to be filled again.


def loop(count: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)


def _div(step: Array | int, by: int) -> Array | int:
    return step // by if isinstance(step, int) else lax.div(step, jnp.int32(by))


def _rem(step: Array | int, by: int) -> Array | int:
    return step % by if isinstance(step, int) else lax.rem(step, jnp.int32(by))
