"""`Pass`, the mathematics that a launch runs on each tile, with its inputs and results.

The passes are `Forward` and `Backward` in `passes.py`, `Rank` in `ranking.py`, and `Count` in `counting.py`.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from hypdist.kernels.gpu.tensor_cores import TensorCores

Sums = dict[str, Array]
"""What a pass keeps for each held row: (held,) or (held, columns) each."""


class Tile(NamedTuple):
    """One strip of a tile of products, which may be all of it. Every array is (held, STRIP), in registers."""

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
    """What a pass returns for one tile."""

    sums: Sums
    weights: tuple[Array, ...] = ()
    """A (held, STRIP) array for each of the pass's `gradients`.

    The gradient is the sum, over all strips, of this array @ the strip's rows of the streamed matrix.
    """
    decay: Array | None = None
    """For each held row, the factor that rescales the first gradient's sum so far when the peak rises."""


class Pass(abc.ABC):
    """What a launch does with each tile of products."""

    holds_rows: ClassVar[bool]
    """Whether a program holds the batch's rows and streams classes, or the other way about."""

    @property
    def gradients(self) -> int:
        """How many gradients with respect to the held matrix the pass computes."""
        return 0

    @abc.abstractmethod
    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        """The sums before the first tile, given the held side's vectors."""

    @abc.abstractmethod
    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited:
        """Adds one tile to the sums."""
