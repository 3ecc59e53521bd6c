"""How a kernel's work is cut up on each kind of card. This module does not need Mosaic GPU."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

from hypdist.kernels import products
from hypdist.kernels.blocks import Shape
from hypdist.kernels.links import Asinh
from hypdist.kernels.workload import Workload
from hypdist.sharding.layout import round_up

Instruction = Literal["wgmma", "mma"]
"""The tensor cores' matrix instruction. Only Hopper has wgmma, and every card from Ampere on has mma."""

CHUNK = 64
"""The bfloat16 numbers in one swizzled line of shared memory. A wide tiling loads so many columns a step."""

STRIP = 64
"""A wider tile of products is visited this many columns at a time, so that its link fits in registers."""

HOPPER = (9, 0)

_SHARED_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227}
"""A program's shared memory, by compute capability."""

_LEAST_SHARED_KIB = 99
"""That of the L4, the RTX cards and any other."""

_MOST_VECTORS = 6
"""The most float32 vectors (`Side.vectors`) that are copied to shared memory with a streamed tile."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    instruction: Instruction
    capability: tuple[int, int]
    terms: int
    """How many bfloat16 terms stand for an operand: see `products.TERMS`."""
    width: int
    """The dim, padded to a multiple of `CHUNK`."""
    narrow: bool
    """Whether a program keeps its held rows whole in shared memory, and their gradient in registers."""
    warpgroups: int
    """How many compute on one stream of tiles. From two on, one more does nothing but copy."""
    held: int
    """The rows that each of them holds."""
    streamed: int
    """The rows of the other matrix in a tile."""

    @property
    def tile(self) -> Shape:
        """The loss's `tile` argument: (the rows that a program holds, those that it streams at a time)."""
        return Shape(self.warpgroups * self.held, self.streamed)

    @property
    def strips(self) -> int:
        return self.streamed // STRIP

    @property
    def staged_strips(self) -> int:
        """How many strips of gradient weights shared memory buffers, to be multiplied or written out."""
        if self.instruction == "mma":
            return 1
        return 0 if self.narrow else 2

    @property
    def chunks(self) -> int:
        """The steps that a tile's product takes."""
        return 1 if self.narrow else self.width // CHUNK

    def stages(self, gradients: bool) -> int:
        """How many steps' operands are in shared memory at once, in a launch with or without gradients."""
        term_bytes = 2 * self.terms
        if self.narrow:
            stage = term_bytes * self.streamed * self.width
        else:
            stage = term_bytes * (self.streamed + self.tile.rows) * CHUNK
        stage += 4 * _MOST_VECTORS * self.streamed
        room = 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB) - 4096  # Less barriers and sums.
        if self.narrow:  # The held rows stay in shared memory.
            room -= term_bytes * self.tile.rows * self.width
        if gradients:
            room -= self.staged_strips * term_bytes * self.tile.rows * STRIP
        if self.warpgroups > 1:  # Such a program has the multiprocessor to itself.
            return min(6, room // stage)
        # A program of one warpgroup leaves room for other programs, which work while it waits.
        return min(2 if stage > 2**14 else 3, room // stage)


def candidates(workload: Workload, instruction: Instruction) -> list[Tiling]:
    """The tilings that fit the card's registers and shared memory, the likeliest to be fastest first."""
    terms, width = products.TERMS[workload.formula.precision], round_up(workload.dim, CHUNK)
    capability = workload.device.capability or HOPPER  # The interpreter copies as Hopper does.
    formula = workload.formula
    # Smoothing sums a second gradient in the forward launch.
    narrow = width == CHUNK or (width == 2 * CHUNK and terms < 3 and not formula.smoothing)
    # These need more registers for each logit, and so spill from the largest tiles.
    is_clamped = isinstance(formula.link, Asinh) and formula.link.clamping_factor is not None
    heavy = formula.smoothing or formula.binary or is_clamped or formula.softcap is not None

    # Each shape is (warpgroups, held, streamed).
    if workload.k:
        # Only one warpgroup: the condition of `Rank`'s loop reduces over all warps, and the scratch memory
        # for that serves just one.
        shapes = [(1, 64, 64), (1, 64, 128)] if instruction == "wgmma" else [(1, 64, 64)]
    elif workload.ranked and instruction == "wgmma":
        shapes = [(2, 64, 64), (1, 64, 64)] if narrow else [(2, 64, 128), (1, 64, 64)]
    elif instruction == "mma":
        shapes = [(1, 64, 64)] if narrow else [(1, 64, 128), (1, 128, 128), (1, 64, 64)]
    elif narrow and not heavy and width == CHUNK and terms == 1:
        shapes = [(2, 64, 64), (3, 64, 64), (1, 64, 64)]
    elif narrow:
        shapes = [(2, 64, 64), (1, 64, 64)]
    elif heavy:
        shapes = [(2, 64, 128), (1, 64, 64)]
    else:
        shapes = [(2, 64, 192), (2, 64, 256), (2, 64, 128), (1, 64, 64)]
    tilings = [Tiling(instruction, capability, terms, width, narrow, *shape) for shape in shapes]
    # The last and smallest fits any card, though with split products it may have room for one stage only.
    return [tiling for tiling in tilings if tiling.stages(gradients=workload.is_loss) >= 2] or tilings[-1:]


def nearest(tilings: list[Tiling], tile: Shape) -> Tiling:
    def distance(tiling: Tiling) -> float:
        return sum(abs(math.log(ours / theirs)) for ours, theirs in zip(tiling.tile, tile, strict=True))

    return min(tilings, key=distance)
