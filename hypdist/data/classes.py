"""A run's classes: which label each id stands for, and how often training saw it."""

from __future__ import annotations

import dataclasses
import decimal
import functools
from collections.abc import Sequence

import numpy as np

from hypdist.data.labels import number_of
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, as_label
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class Classes:
    labels: Sequence[Label]
    counts: np.ndarray | None = None
    """Training rows with each class, where they were counted."""
    rows: int = 0
    """Training rows with any."""

    @classmethod
    def fit(cls, names: Sequence[Label], labels: Ragged) -> Classes:
        """Sorted, so that they do not depend on the order of the rows."""
        counts = np.zeros(len(names), np.int64)
        np.add.at(counts, labels.values, 1)
        rows = int(np.count_nonzero(labels.lengths()))
        if isinstance(names, range):
            return cls(names, counts, rows)
        order = sorted(range(len(names)), key=lambda i: (isinstance(names[i], str), names[i]))
        return cls([names[i] for i in order], counts[order], rows)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {str(label): index for index, label in enumerate(self.labels)}

    def ids(self, labels: Sequence[Label]) -> np.ndarray:
        """Each label's class id, or −1."""
        if not isinstance(self.labels, range):
            return np.fromiter((self._ids.get(str(label), -1) for label in labels), np.int32, len(labels))
        if isinstance(labels, range):
            numbers = np.arange(len(labels), dtype=np.int32)
        else:
            written = (as_label(str(label)) for label in labels)
            numbers = np.fromiter((n if isinstance(n, int) else -1 for n in written), np.int64, len(labels))
        numbers[(numbers < 0) | (numbers >= len(self))] = -1
        return numbers.astype(np.int32, copy=False)

    @functools.cached_property
    def _by_value(self) -> dict[decimal.Decimal | None, Label]:
        return {number_of(label): label for label in reversed(self.labels)}

    def lookalike(self, label: Label) -> Label | None:
        """The first class that is the same number, however it is written."""
        if (value := number_of(label)) is None:
            return None
        if isinstance(self.labels, range):
            return int(value) if 0 <= value < len(self) and value == int(value) else None
        return self._by_value.get(value)

    def of_columns(self, width: int, where: str) -> Sequence[Label]:
        """What the columns of a label matrix stand for: the classes in order, or else their own numbers."""
        if width == len(self):
            return self.labels
        numbers = isinstance(self.labels, range) or all(
            isinstance(n, int) and 0 <= n < width for n in self.labels
        )
        if not numbers:
            raise UsageError(
                f"{where} has a label matrix of {width} columns, and the model has {len(self)} classes; "
                "give a column for each, in the order of its labels"
            )
        return range(width)
