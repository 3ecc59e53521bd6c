"""Grain pipelines whose item is a whole batch, which is far faster than batching single examples."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from hypdist.data.cache import Cache
from hypdist.data.features import EncoderInput, Features, RowCount, power_of_two
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label
from hypdist.data.workers import in_workers
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare


class Overflow(NamedTuple):
    """The labels that do not fit in `Batch.labels`, cut into parts of the same width.

    Keeping them apart means that one row with very many labels does not widen every row.
    """

    owners: np.ndarray | Array
    """(parts,) int32: the row of the whole batch that each part belongs to."""
    labels: np.ndarray | Array
    """(parts, width) int32, padded with −1."""


class ClassTexts(NamedTuple):
    """The classes whose texts a step encodes.

    `ids` and `log_weights` are as in a sampled softmax's `Sample`. `features` is the texts' encoder input.
    """

    ids: np.ndarray | Array
    log_weights: np.ndarray | Array
    has_text: np.ndarray | Array
    features: EncoderInput
    rows: RowCount | None = None


class Batch(NamedTuple):
    """One process's share of a batch."""

    features: EncoderInput
    labels: np.ndarray | Array
    """(batch, width) int32 class ids, padded with −1. A row that only pads the batch is all −1."""
    overflow: Overflow | None = None
    excluded: np.ndarray | Array | None = None
    """The classes that each row leaves out, padded like the labels."""
    classes: ClassTexts | None = None
    rows: RowCount | None = None


class Source(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Batch:
        """This process's share of a batch of these examples, padded to `size` with ignored rows."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    features: Features
    labels: Ragged
    names: Sequence[Label]
    """What each number in `labels` stands for."""
    class_ids: np.ndarray
    """The class of each name, or −1."""
    kept: np.ndarray | None = None
    """The rows that count as its examples, if not all do."""
    fingerprint: str = ""
    """The same for the same rows in the same order."""
    excluded: Ragged | None = None
    """The class ids that each row leaves out."""
    has_own_class: np.ndarray | None = None
    """For each row, whether --exclude-own-class left out a class whose text is the same as the row's."""

    def __len__(self) -> int:
        return len(self.labels if self.kept is None else self.kept)

    def labelled(self) -> Dataset:
        """Without the rows that have no label."""
        has_label = self.labels.lengths(self.kept) > 0
        return (
            self if has_label.all() else dataclasses.replace(self, kept=self.rows(np.flatnonzero(has_label)))
        )

    @property
    def unlabelled(self) -> int:
        """How many rows `labelled` left out."""
        return len(self.labels) - len(self)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.kept is None else self.kept[indices]

    @functools.cached_property
    def _most_labels(self) -> int:
        return max(1, int(self.labels.lengths().max()))

    @functools.cached_property
    def _most_excluded(self) -> int:
        return 0 if self.excluded is None else int(self.excluded.lengths().max(initial=1))

    def left_out(self, rows: np.ndarray, size: int, least: int = 1) -> np.ndarray | None:
        """The classes that these rows exclude, as a (size, width) matrix padded with −1, or None.

        The width is a power of two, and at least `least`. A new width compiles anew, but each column costs
        a comparison for each logit. So up to 4 columns are always there, and more only when needed.
        """
        if self.excluded is None:
            return None
        width = power_of_two(max(int(self.excluded.lengths(rows).max()), min(self._most_excluded, 4), least))
        return np.pad(
            self.excluded.padded(rows, width, -1), [(0, size - len(rows)), (0, 0)], constant_values=-1
        )

    def batch(self, indices: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Batch:
        rows = self.rows(indices)
        lengths = self.labels.lengths(rows)
        # With a width above twice the mean label count, the overflow needs at most size / 2 extra rows.
        enough = int(min(lengths.max(), 2 * lengths.sum() // size + 1))
        width = min(self._most_labels, power_of_two(max(32, enough)))
        owners, entries = self.labels.entries(rows)
        ids = self.class_ids[self.labels.values[entries]]
        # A row's labels are cut into parts of `width`. Part 0 stays in the row; each other gets an extra row.
        parts, columns = np.divmod(entries - self.labels.starts[rows][owners], width)
        starts_extra_row = (parts > 0) & (columns == 0)
        extra = round_up(size // 2 + 1, share.devices) if starts_extra_row.any() else 0
        labels = np.full((size + extra, width), -1, np.int32)
        extra_rows = size - 1 + np.cumsum(starts_extra_row)  # They follow the batch's own `size` rows.
        target_rows = np.where(parts > 0, extra_rows, owners)
        labels[target_rows, columns] = ids
        overflow = None
        if extra:
            mine = share.of(np.arange(extra))
            extra_owners = np.pad(owners[starts_extra_row], (0, extra - starts_extra_row.sum()))
            overflow = Overflow(extra_owners[mine], labels[size + mine])
        mine = share.of(np.arange(size))
        excluded = self.left_out(rows, size)
        if excluded is not None:  # A row never excludes one of its own labels, even one that overflowed.
            clashes, columns = np.nonzero(excluded[owners] == ids[:, None])
            excluded[owners[clashes], columns] = -1
            excluded = excluded[mine]
        return Batch(self.features.read(rows, size, share, epoch), labels[mine], overflow, excluded)


def batches_per_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


@functools.lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same stream in every NumPy version.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def batch_of(source: Source, batch_size: int, share: BatchShare, step: int, seed: int) -> Batch:
    """This process's share of the batch for `step`. An epoch has each example once, shuffled.

    A batch depends only on the seed and its step, so resuming needs no other state.
    """
    epoch, index = divmod(step, batches_per_epoch(len(source), batch_size))
    indices = _order(len(source), seed, epoch)[index * batch_size : (index + 1) * batch_size]
    batch = source.batch(indices, round_up(batch_size, share.devices), share, epoch)
    return batch._replace(rows=RowCount(batch_size))


def batches(
    source: Source,
    batch_size: int,
    share: BatchShare,
    steps: range,
    seed: int,
    workers: int = 0,
    cache: Path | None = None,
) -> Generator[Batch]:
    """The batches of these steps, prefetched. Closing it ends the `workers`, which take the steps in turn.

    Workers memory-map the source's arrays. Any that are only in memory are first written under `cache`.
    """
    import grain  # Predicting does without it.

    make = functools.partial(batch_of, source, batch_size, share, seed=seed)
    if workers:
        yield from in_workers(make, steps, workers, Cache(cache))
        return
    stream = (
        grain.MapDataset.range(steps.start, steps.stop).map(make).to_iter_dataset(grain.ReadOptions(1, 4))
    )
    with contextlib.closing(iter(stream)) as iterator:
        yield from iterator
