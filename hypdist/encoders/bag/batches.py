"""Sparse features: a batch of them as an encoder takes it, and the stores that it is read from."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from hypdist.data.features import power_of_two
from hypdist.data.ragged import Ragged
from hypdist.encoders.featurizer import BatchOutline, PortableInput
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare

PORTABLE = {
    "ids": PortableInput("int32", ("batch", "width")),
    "values": PortableInput("float32", ("batch", "width")),
}
"""A `Bag`, as an exported program takes it."""

FEATURES_A_ROW = 32
"""What `hypdist plan` assumes."""
NARROWEST_BAG = 32
"""The least width of a padded `Bag`."""


class Bag(NamedTuple):
    """A row for each example. Its weights have length 1, or are all 0; padding has weight 0."""

    ids: np.ndarray | Array  # (batch, width) int32
    weights: np.ndarray | Array  # (batch, width) float32


class Packed(NamedTuple):
    """A `Bag`'s rows laid end to end, so that one long row does not widen the batch. Padding has id −1."""

    ids: np.ndarray | Array  # (entries,) int32
    weights: np.ndarray | Array  # (entries,) float32
    lengths: np.ndarray | Array  # (batch,) int32

    @classmethod
    def outlined(cls, batch: BatchOutline) -> Packed:
        entries = (batch.rows * FEATURES_A_ROW,)
        return cls(batch.array(entries), batch.array(entries, np.float32), batch.array((batch.rows,)))


@dataclasses.dataclass(frozen=True)
class Bags:
    """The `Features` of sparse rows. A batch's sizes are rounded up, so that few shapes are ever compiled."""

    weights: Ragged
    ids: np.ndarray
    packed: bool = True
    least: int = 0
    """The fewest entries that a packed batch has room for."""

    @functools.cached_property
    def _length_statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation of a row's count of entries, in a sample of the rows."""
        lengths = self.weights.lengths(np.arange(0, len(self.weights), 1 + len(self.weights) // 2**16))
        return float(lengths.mean()), float(lengths.std())

    def for_batches(self, batches: Sequence[np.ndarray]) -> Bags:
        # In a file's own order the long rows come together, and batches vary far more than `_room` assumes.
        # So make room for the largest of these batches, up to four times their mean.
        totals = [int(self.weights.lengths(rows).sum()) for rows in batches]
        return dataclasses.replace(self, least=power_of_two(min(max(totals), 4 * sum(totals) // len(totals))))

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Bag | Packed:
        lengths = self.weights.lengths(rows)
        if not self.packed:
            width = power_of_two(max(int(lengths.max()), NARROWEST_BAG))
            rows = share.of(np.resize(rows, size))
            ids = Ragged(self.ids, self.weights.starts).padded(rows, width, 0)
            return Bag(ids, self.weights.padded(rows, width, 0))
        # The rows that fill the batch are empty. Repeats of a few long ones would call for another shape.
        lengths = np.pad(lengths, (0, size - len(rows)))
        room = round_up(self._room(size, int(lengths.sum())), share.devices)
        _, entries = self.weights.entries(rows)
        entries = share.of(np.pad(entries, (0, room - len(entries)), constant_values=-1))
        real = entries[entries >= 0]  # The padding is last.
        ids, weights = np.full(len(entries), -1, np.int32), np.zeros(len(entries), np.float32)
        ids[: len(real)], weights[: len(real)] = self.ids[real], self.weights.values[real]
        return Packed(ids, weights, share.of(lengths).astype(np.int32))

    def _room(self, rows: int, needed: int) -> int:
        """How many entries a packed batch has: one count that serves nearly all batches of so many rows."""
        mean, deviation = self._length_statistics
        usual = self.least or math.ceil(mean * rows + 4 * deviation * rows**0.5)
        # Steps of a sixteenth of the next power of two give few shapes, and little padding.
        usual = round_up(max(usual, 256), power_of_two(usual) // 16 or 1)
        return usual if needed <= usual else power_of_two(needed)


class Totals(NamedTuple):
    """Each row's weighted sum of embeddings, in place of its bag."""

    sums: np.ndarray | Array


@dataclasses.dataclass(frozen=True)
class Summed:
    """Bags that the host sums, so that no program depends on a text's length. It needs the whole table."""

    bags: Bags
    embeddings: np.ndarray

    def for_batches(self, batches: Sequence[np.ndarray]) -> Summed:
        return self

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Totals:
        sums = np.zeros((size, self.embeddings.shape[1]), np.float32)
        sums[: len(rows)] = self.bags.weights.sums(self.bags.ids, self.embeddings, rows)
        return Totals(sums)
