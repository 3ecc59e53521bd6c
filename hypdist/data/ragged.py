"""Rows of different lengths, stored end to end."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


@dataclasses.dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    starts: np.ndarray
    """Where each row begins, and last where the values end."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[object]], dtype: DTypeLike) -> Ragged:
        return cls.from_lengths(np.fromiter(itertools.chain.from_iterable(rows), dtype), list(map(len, rows)))

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: ArrayLike) -> Ragged:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def lengths(self, rows: np.ndarray | None = None) -> np.ndarray:
        return np.diff(self.starts) if rows is None else self.starts[rows + 1] - self.starts[rows]

    def entries(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each entry of these rows: its index into `rows`, and its index into `values`."""
        lengths = self.lengths(rows)
        owners = np.repeat(np.arange(len(rows), dtype=np.int32), lengths)
        starts_in_result = np.cumsum(lengths) - lengths
        shifts = self.starts[rows] - starts_in_result
        return owners, np.arange(len(owners)) + shifts[owners]

    def padded(self, rows: np.ndarray, width: int, fill: float) -> np.ndarray:
        """These rows as a matrix. None may be longer than `width`."""
        matrix = np.full((len(rows), width), fill, self.values.dtype)
        matrix[np.arange(width) < self.lengths(rows)[:, None]] = self.values[self.entries(rows)[1]]
        return matrix

    def part(self, start: int, stop: int) -> Ragged:
        starts = self.starts[start : stop + 1]
        return Ragged(self.values[starts[0] : starts[-1]], starts - starts[0])

    def sums(self, ids: np.ndarray, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, Σ value · table[id], where `ids[i]` is the id of `values[i]`."""
        sums = np.empty((len(rows), table.shape[1]), table.dtype)
        for total, start, stop in zip(
            sums, self.starts[rows].tolist(), self.starts[rows + 1].tolist(), strict=True
        ):
            np.dot(self.values[start:stop], table.take(ids[start:stop], axis=0), out=total)
        return sums

    def normalized(self) -> Ragged:
        """In float32, with each row scaled to a Euclidean norm of 1. A row of zeros stays so."""
        counts = self.lengths()
        squares = np.square(self.values, dtype=np.float64)
        norms = np.sqrt(np.add.reduceat(squares, self.starts[:-1][counts > 0]))
        divisors = np.repeat(np.where(norms, norms, 1), counts[counts > 0])
        return Ragged(np.divide(self.values, divisors, out=divisors).astype(np.float32), self.starts)


class Offsets:
    """Turns the row starts of one chunk after another into those of the whole."""

    def __init__(self) -> None:
        self._end: int | None = None

    def __call__(self, starts: np.ndarray) -> np.ndarray:
        starts = starts if self._end is None else starts[1:] + self._end
        self._end = int(starts[-1])
        return starts
