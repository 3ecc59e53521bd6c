"""Grain pipelines whose item is a whole batch, which is far faster than batching single examples."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import grain
import jax
import numpy as np


class Batch(NamedTuple):
    features: Any
    labels: Any  # (batch,) int32; −1 for a row that only fills the batch


@dataclasses.dataclass(frozen=True)
class Dataset:
    features: Any
    """A pytree whose leaves take an array of row numbers as an index."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """These rows, filled up to `size` with ignored repeats of them."""
        filled = np.resize(rows, size)
        labels = np.where(np.arange(size) < len(rows), self.labels[filled], -1).astype(np.int32)
        return Batch(jax.tree.map(lambda leaf: leaf[filled], self.features), labels)


def batches_per_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


def batches(
    dataset: Dataset, batch_size: int, padded_size: int, steps: range, seed: int | None = None
) -> Iterator[Batch]:
    """The batches of these steps, prefetched. An epoch has each example once, shuffled if there is a seed.

    A batch depends only on the seed and its step, so the step is all the position there is to resume.
    """
    per_epoch = batches_per_epoch(len(dataset), batch_size)

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        # RandomState, unlike Generator, promises the same stream in every NumPy version.
        return (
            np.arange(len(dataset))
            if seed is None
            else np.random.RandomState([seed, epoch]).permutation(len(dataset))
        )

    def batch(step: int) -> Batch:
        epoch, index = divmod(step, per_epoch)
        return dataset.batch(order(epoch)[index * batch_size : (index + 1) * batch_size], padded_size)

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(grain.MapDataset.range(steps.start, steps.stop).map(batch).to_iter_dataset(options))
