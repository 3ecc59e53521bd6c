"""The stores that a batch's features are read from. Each kind of encoder may add its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from hypdist.sharding.processes import BatchShare

EncoderInput = Any
"""A pytree of arrays, each with a row for each example."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RowCount:
    """A whole batch's size before it is padded to a multiple of the devices. Static under `jit`.

    An encoder that keeps batch statistics sees only so many rows, so that those do not depend on the mesh.
    """

    count: int


class Features(Protocol):
    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> EncoderInput:
        """This process's share of the arrays of a batch of these rows, padded to `size`."""

    def for_batches(self, batches: Sequence[np.ndarray]) -> Features:
        """The same features, in arrays of one shape for all these batches if that wastes little."""


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each scaled to length 1, unless it is zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def powers_of_two(least: int, most: int) -> list[int]:
    """Every value that `power_of_two(max(size, least))` has for a size of up to `most`."""
    first, last = (least - 1).bit_length(), (max(least, most) - 1).bit_length()
    return [1 << exponent for exponent in range(first, last + 1)]


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Any pytree of arrays with a row for each example."""

    tree: EncoderInput

    def __post_init__(self) -> None:
        """A JAX array would stay on its device, and reading each batch would run a program there."""
        on_host = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, self.tree)
        object.__setattr__(self, "tree", on_host)

    def for_batches(self, batches: Sequence[np.ndarray]) -> Arrays:
        return self

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> EncoderInput:
        return jax.tree.map(lambda leaf: np.asarray(leaf[share.of(np.resize(rows, size))]), self.tree)


class Encoded(NamedTuple):
    """What a frozen encoder gave, in place of its input."""

    output: np.ndarray | Array


@dataclasses.dataclass(frozen=True)
class Outputs:
    """A frozen encoder's output for every row, computed once and read in place of the features."""

    values: np.ndarray
    places: np.ndarray
    """Each row's index into `values`, which are in the order that they were computed in."""

    def for_batches(self, batches: Sequence[np.ndarray]) -> Outputs:
        return self

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Encoded:
        return Encoded(self.values[self.places[share.of(np.resize(rows, size))]])
