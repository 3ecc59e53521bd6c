"""Rings of buffers in shared memory, which are filled some steps before their turn.

A warpgroup calls `acquire(step)` before it reads a step's operands, and `release(step)` once it has.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels.gpu.tilings import HOPPER, Tiling

Ref = Any
"""A Pallas reference to an array in a kernel's memory."""

WARPGROUP = "warpgroup"
"""The name of the axis over a program's warpgroups."""

_REGISTERS = {2: (240, 24), 3: (160, 24)}
"""Maps the number of computing warpgroups to the registers per thread: (in those, in the copying one)."""


class Copy(NamedTuple):
    source: Ref
    target: Ref
    needed: Array | None = None
    """Whether this step reads it, if not every step does."""


@dataclasses.dataclass(frozen=True)
class Ring(abc.ABC):
    """Copies each step's operands from the device's memory into slot `step % stages`, ahead of their use."""

    stages: int
    """The number of slots."""
    steps: int
    """The number of steps in the whole program."""
    copies: Callable[[Array, Array], Sequence[Copy]]
    """What to copy for a step, into a slot."""
    barriers: Sequence[Ref]
    """Arrays of one barrier per slot, as far as needed: [0] signals a filled slot, and [1] a free one."""
    warpgroups: int

    @staticmethod
    @abc.abstractmethod
    def scratch(stages: int, copies: int, warpgroups: int) -> list[object]:
        """What to allocate for `barriers`."""

    @abc.abstractmethod
    def run(self, compute: Callable[[Array | int], None]) -> None:
        """Starts the copies, and calls `compute` in each computing warpgroup, with its index."""

    @abc.abstractmethod
    def acquire(self, step: Array) -> None: ...

    @abc.abstractmethod
    def release(self, step: Array) -> None: ...

    def slot(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.stages))


class TmaRing(Ring):
    """From Hopper on, the tensor memory accelerator copies, and a barrier tells when it is done."""

    @staticmethod
    def scratch(stages: int, copies: int, warpgroups: int) -> list[object]:
        return [plgpu.Barrier(num_arrivals=copies, num_barriers=stages)]

    def _fetch(self, step: Array) -> None:
        slot = self.slot(step)
        filled = self.barriers[0].at[slot]

        def start(copy: Copy) -> None:
            plgpu.copy_gmem_to_smem(copy.source, copy.target, filled)

        for copy in self.copies(step, slot):
            if copy.needed is None:
                start(copy)
            else:
                lax.cond(copy.needed, lambda copy=copy: start(copy), lambda: plgpu.barrier_arrive(filled))

    def _fetch_first(self) -> None:
        pl.loop(jnp.int32(0), jnp.int32(min(self.stages, self.steps)))(self._fetch)

    def run(self, compute: Callable[[Array | int], None]) -> None:
        self._fetch_first()
        compute(0)

    def acquire(self, step: Array) -> None:
        plgpu.barrier_wait(self.barriers[0].at[self.slot(step)])

    def release(self, step: Array) -> None:
        plgpu.commit_smem()  # Orders this warpgroup's reads before the next copy.
        pl.when(step + self.stages < self.steps)(lambda: self._refill(step))

    def _refill(self, step: Array) -> None:
        self._fetch(step + self.stages)


class SharedTmaRing(TmaRing):
    """Several warpgroups compute on each tile, and one more copies as soon as all have released a slot."""

    @staticmethod
    def scratch(stages: int, copies: int, warpgroups: int) -> list[object]:
        return [plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (copies, warpgroups)]

    def run(self, compute: Callable[[Array | int], None]) -> None:
        index = lax.axis_index(WARPGROUP)
        many, few = _REGISTERS[self.warpgroups]

        def consume() -> None:
            plgpu.set_max_registers(many, action="increase")
            compute(index)

        def produce() -> None:
            plgpu.set_max_registers(few, action="decrease")
            self._fetch_first()

            @pl.loop(jnp.int32(min(self.stages, self.steps)), jnp.int32(self.steps))
            def _(step: Array) -> None:
                plgpu.barrier_wait(self.barriers[1].at[self.slot(step)])
                self._fetch(step)

        lax.cond(index < self.warpgroups, consume, produce)

    def _refill(self, step: Array) -> None:
        plgpu.barrier_arrive(self.barriers[1].at[self.slot(step)])


class CpAsyncRing(Ring):
    """Before Hopper, the threads themselves copy, with the instruction cp.async.

    They cannot wait for one copy, only until at most n are in flight, and n is fixed at compile time. So
    every step makes all its copies, needed or not, and the last step's are repeated past the end.
    """

    @staticmethod
    def scratch(stages: int, copies: int, warpgroups: int) -> list[object]:
        return []

    def _fetch(self, step: Array) -> None:
        for copy in self.copies(jnp.minimum(step, self.steps - 1), self.slot(step)):
            plgpu.copy_gmem_to_smem(copy.source, copy.target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def run(self, compute: Callable[[Array | int], None]) -> None:
        pl.loop(jnp.int32(0), jnp.int32(self.stages))(self._fetch)
        compute(0)
        plgpu.wait_gmem_to_smem(0)

    def acquire(self, step: Array) -> None:
        plgpu.wait_gmem_to_smem((self.stages - 1) * len(self.copies(step, self.slot(step))))

    def release(self, step: Array) -> None:
        # Mosaic puts a barrier before each copy and around each store, so no warp is still reading the slot.
        self._fetch(step + self.stages)


def ring_for(tiling: Tiling) -> type[Ring]:
    if tiling.capability < HOPPER:
        return CpAsyncRing
    return TmaRing if tiling.warpgroups == 1 else SharedTmaRing
