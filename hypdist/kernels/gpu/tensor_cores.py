"""One warpgroup's matrix products, with either generation of tensor-core instruction.

Every operand is some bfloat16 terms, in a list or along a first axis, and every sum is float32, in registers.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels import products
from hypdist.kernels.gpu.rings import Ref, Ring
from hypdist.kernels.gpu.tilings import CHUNK, STRIP, Tiling

Operands = Callable[[Array], tuple[Ref, Ref]]
"""Maps a step to its held and streamed operands."""


def swizzled(*shape: int) -> object:
    """Shared memory in the arrangement that tensor cores read without bank conflicts."""
    transforms = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


@dataclasses.dataclass(frozen=True)
class TensorCores(abc.ABC):
    tiling: Tiling
    interpret: bool

    @property
    @abc.abstractmethod
    def layout(self) -> plgpu.Layout:
        """How a product's entries are laid out over the threads' registers."""

    @abc.abstractmethod
    def publish(self) -> None:
        """Lets later products read what the threads have stored in shared memory."""

    @abc.abstractmethod
    def product(self, ring: Ring, first: Array, operands: Operands) -> Array:
        """held @ streamedᵀ, over a tile's steps from `first` on. It releases all of them but the last."""

    @abc.abstractmethod
    def add_product(self, total: Array, tile: Sequence[Array], streamed: Ref, staging: Ref) -> Array:
        """total + tile @ streamed."""

    @abc.abstractmethod
    def write(self, strip: Sequence[Array], targets: Sequence[Ref], staging: Ref) -> None:
        """Stores a strip in the device's memory, by the time that `finish_writing` returns."""

    @abc.abstractmethod
    def finish_writing(self) -> None: ...

    def full(self, value: float, columns: int | None = None, dtype: type = jnp.float32) -> Array:
        """A number for each held row, or that many `columns` of them."""
        if columns is None:
            return plgpu.layout_cast(jnp.full(self.tiling.held, value, dtype), self.layout.reduce(1))
        return plgpu.layout_cast(jnp.full((self.tiling.held, columns), value, dtype), self.layout)

    def spread(self, vector: Array, axis: int, columns: int = STRIP) -> Array:
        """Broadcasts a vector that runs along `axis` of a tile, which Mosaic does not do by itself."""
        shape = self.tiling.held, columns
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), self.layout)


class Wgmma(TensorCores):
    """Hopper's products, which read shared memory themselves and run while the threads go on."""

    @property
    def layout(self) -> plgpu.Layout:
        return plgpu.Layout.WGMMA

    def publish(self) -> None:
        plgpu.commit_smem()

    def product(self, ring: Ring, first: Array, operands: Operands) -> Array:
        tiling = self.tiling

        assert tiling.chunks == 1 or ring.stages > 1, "a step is acquired before the one before is released"

        def accumulate(total: Ref) -> Array:
            def multiply(step: Array) -> None:
                ring.acquire(step)
                held, streamed = operands(step)
                for i, j in products.pairs(tiling.terms):
                    plgpu.wgmma(total, held.at[i], streamed.at[j].transpose((1, 0)))

            def multiply_and_release_previous(chunk: Array) -> None:
                multiply(first + chunk)
                # Wait for the previous step's products. Only this step's stay in flight.
                plgpu.wgmma_wait(len(products.pairs(tiling.terms)))
                ring.release(first + chunk - 1)

            multiply(first)
            if tiling.chunks > 1:
                pl.loop(jnp.int32(1), jnp.int32(tiling.chunks))(multiply_and_release_previous)
            return total[...]

        return pl.run_scoped(accumulate, plgpu.ACC((tiling.held, tiling.streamed), jnp.float32))

    def add_product(self, total: Array, tile: Sequence[Array], streamed: Ref, staging: Ref) -> Array:
        def accumulate(total: Ref) -> None:
            for i, j in products.pairs(self.tiling.terms):
                plgpu.wgmma(total, tile[i], streamed.at[j])

        return pl.run_state(accumulate)(plgpu.ACC.init(total))

    def write(self, strip: Sequence[Array], targets: Sequence[Ref], staging: Ref) -> None:
        # Wait until all strips but the latest have been copied out, so that this buffer is free again.
        plgpu.wait_smem_to_gmem(len(strip) * (self.tiling.staged_strips - 1), wait_read_only=True)
        for index, term in enumerate(strip):
            staging[index] = term
        plgpu.commit_smem()
        for index, target in enumerate(targets):
            plgpu.copy_smem_to_gmem(staging.at[index], target)

    def finish_writing(self) -> None:
        plgpu.wait_smem_to_gmem(0)


class Mma(TensorCores):
    """The products of Ampere and every later card, whose operands the threads load into registers."""

    @property
    def layout(self) -> plgpu.Layout:
        return plgpu.Layout.MMA_ACC(jnp.bfloat16)

    def publish(self) -> None:
        """The threads load the operands themselves."""

    def _add(self, total: Array, left: Ref, right: Ref, transposed: bool) -> Array:
        for i, j in products.pairs(self.tiling.terms):
            a = plgpu.load(left.at[i], layout=plgpu.Layout.MMA_LHS(jnp.bfloat16))
            term = right.at[j].transpose((1, 0)) if transposed else right.at[j]
            b = plgpu.load(term, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
            if self.interpret:  # The interpreter has no mma.
                total += jnp.matmul(a, b, preferred_element_type=jnp.float32)
            else:
                total = plgpu.mma(total, a, b)
        return total

    def product(self, ring: Ring, first: Array, operands: Operands) -> Array:
        tiling = self.tiling

        def multiply(chunk: Array, total: Array) -> Array:
            ring.acquire(first + chunk)
            total = self._add(total, *operands(first + chunk), transposed=True)
            if tiling.chunks > 1:
                pl.when(chunk < tiling.chunks - 1)(lambda: ring.release(first + chunk))
            return total

        zeros = self.full(0, tiling.streamed)
        if tiling.chunks == 1:
            return multiply(jnp.int32(0), zeros)
        return lax.fori_loop(jnp.int32(0), jnp.int32(tiling.chunks), multiply, zeros)

    def add_product(self, total: Array, tile: Sequence[Array], streamed: Ref, staging: Ref) -> Array:
        # Only through shared memory can Mosaic turn one product's result into the next one's operand.
        for index, term in enumerate(tile):
            staging[index] = term
        return self._add(total, staging, streamed, transposed=False)

    def write(self, strip: Sequence[Array], targets: Sequence[Ref], staging: Ref) -> None:
        whole_lines = plgpu.Layout.SMEM_GMEM_COPY(strip[0].shape, jnp.bfloat16, swizzle=128)
        for index, target in enumerate(targets):
            staging[index] = strip[index]
            target[...] = plgpu.load(staging.at[index], layout=whole_lines)

    def finish_writing(self) -> None:
        """The threads stored each strip themselves."""


def tensor_cores(tiling: Tiling, interpret: bool) -> TensorCores:
    return (Wgmma if tiling.instruction == "wgmma" else Mma)(tiling, interpret)
