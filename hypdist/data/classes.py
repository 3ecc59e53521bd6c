"""A run's classes: which label each id stands for, and how often training saw it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, as_label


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
