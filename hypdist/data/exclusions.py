"""Pairs of a row and a class that its ranking leaves out."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hypdist.data import files, spelling
from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.labels import normalised
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, Reading
from hypdist.errors import UsageError

_IN_PYTHON = "exclude"


@dataclasses.dataclass(frozen=True)
class Pairs:
    source: str
    rows: np.ndarray
    labels: Sequence[Label]

    @classmethod
    def read(cls, path: Path) -> Pairs:
        """From the Extreme Classification Repository's lines of a row, counted from 0, and a label."""
        rows, labels = [], []
        for number, line in files.lines(path):
            if len(fields := line.split(maxsplit=1)) == 2 and fields[0].isdecimal() and len(fields[0]) < 18:
                rows.append(int(fields[0]))
                labels.append(fields[1].strip())
            elif fields:
                raise UsageError(
                    f"{path}, line {number}: expected a row and a class, not {line.strip()[:60]!r}"
                )
        return cls(str(path), np.array(rows, np.int64), labels)

    @classmethod
    def of(cls, lists: Sequence[Sequence[Label]]) -> Pairs:
        rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        return cls(_IN_PYTHON, rows, [label for labels in lists for label in labels])

    def applied(self, datasets: Iterable[Dataset], classes: Classes, reading: Reading) -> Iterator[Dataset]:
        """Each data set, with these pairs added to its `excluded`.

        The data sets are consecutive parts of one input, and `rows` counts through all of them. A pair whose
        class the model lacks is skipped.
        """
        ids = classes.ids(spelling.matched(normalised(self.labels), classes, reading, self.source))
        unknown = np.flatnonzero(ids < 0)
        if self.source != _IN_PYTHON and len(unknown) > len(ids) / 2:
            raise UsageError(
                f"{self.source}: {len(unknown):,} of its {len(ids):,} pairs name no class of this model, "
                f"such as {self.labels[unknown[0]]}; each line needs a row's number and then a label"
            )
        start = 0
        for dataset in datasets:
            count = len(dataset.labels)
            here = (ids >= 0) & (start <= self.rows) & (self.rows < start + count)
            # Each (row, class) is packed into one integer, so that np.unique sorts them and drops repeats.
            keys = (self.rows[here] - start) * len(classes) + ids[here]
            if own := dataset.excluded:
                keys = np.append(keys, np.repeat(np.arange(count), own.lengths()) * len(classes) + own.values)
            rows, values = np.divmod(np.unique(keys), len(classes))
            excluded = Ragged.from_lengths(values.astype(np.int32), np.bincount(rows, minlength=count))
            yield dataclasses.replace(dataset, excluded=excluded)
            start += count
        if self.rows.max(initial=-1) >= start:
            raise UsageError(
                f"{self.source} names row {self.rows.max()}, and the rows go from 0 to {start - 1}"
            )
