"""What a launch asks of the pass that it runs, and what it hands over."""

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
