"""A batch's features, in the forms that encoders take, and the stores that they are read from."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hypdist.data.ragged import Ragged
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import Share


class Features(Protocol):
    def read(self, rows: np.ndarray, share: Share, epoch: int) -> Any:
        """This process's share of the arrays of the batch that has these rows."""


class Bag(NamedTuple):
    """A row for each example. Its weights have length 1, or are all 0; padding has weight 0."""

    ids: Any  # (batch, width) int32
    weights: Any  # (batch, width) float32


class Packed(NamedTuple):
    """The same, end to end, so that one long example does not widen the whole batch. Padding has id −1."""

    ids: Any  # (entries,) int32
    weights: Any  # (entries,) float32
    lengths: Any  # (batch,) int32


def power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class Bags:
    """Sparse rows. Sizes are rounded up, so that few shapes are ever compiled."""

    weights: Ragged
    ids: np.ndarray
    packed: bool = True

    @functools.cached_property
    def _length(self) -> tuple[float, float]:
        lengths = self.weights.lengths(np.arange(0, len(self.weights), 1 + len(self.weights) // 2**16))
        return float(lengths.mean()), float(lengths.std())

    def read(self, rows: np.ndarray, share: Share, epoch: int) -> Bag | Packed:
        lengths = self.weights.lengths(rows)
        if not self.packed:
            width, rows = power_of_two(max(int(lengths.max()), 32)), share.of(rows)
            ids = Ragged(self.ids, self.weights.starts).padded(rows, width, 0)
            return Bag(ids, self.weights.padded(rows, width, 0))
        mean, deviation = self._length
        size = math.ceil(mean * len(rows) + 4 * deviation * len(rows) ** 0.5)
        size = round_up(max(size, 256), power_of_two(size) // 16 or 1)
        size = size if lengths.sum() <= size else power_of_two(int(lengths.sum()))
        entries = self.weights.entries(rows)[1]
        entries = share.of(
            np.pad(entries, (0, round_up(size, share.devices) - len(entries)), constant_values=-1)
        )
        real = entries[entries >= 0]  # The padding is last.
        ids, weights = np.full(len(entries), -1, np.int32), np.zeros(len(entries), np.float32)
        ids[: len(real)], weights[: len(real)] = self.ids[real], self.weights.values[real]
        return Packed(ids, weights, share.of(lengths).astype(np.int32))


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Any pytree of arrays with a row for each example."""

    tree: Any

    def read(self, rows: np.ndarray, share: Share, epoch: int) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf[share.of(rows)]), self.tree)
