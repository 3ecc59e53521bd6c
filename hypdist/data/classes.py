"""A run's classes: which label each id stands for, and how often training saw it."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hypdist.data.labels import normalised, number_of
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, as_label
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class Classes:
    labels: Sequence[Label]
    """The label of each class id. A `range` if only a count was given, as by a header or a label matrix."""
    counts: np.ndarray | None = None
    """How many training rows have each class, or None if they were not counted."""
    rows: int = 0
    """How many training rows have at least one label."""
    texts: Sequence[str] | None = None
    """What each is called, or "" for one that has no text."""

    @classmethod
    def fit(cls, names: Sequence[Label], labels: Ragged) -> Classes:
        """The classes of a training set, whose `labels` are indices into `names`.

        They are sorted, so that their ids do not depend on the order of the rows.
        """
        counts = np.zeros(len(names), np.int64)
        np.add.at(counts, labels.values, 1)
        rows = int(np.count_nonzero(labels.lengths()))
        if isinstance(names, range):
            return cls(names, counts, rows)
        order = sorted(range(len(names)), key=lambda i: _order(names[i]))
        return cls([names[i] for i in order], counts[order], rows)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def several_a_row(self) -> bool:
        """Whether some training row had several labels."""
        return self.counts is not None and int(self.counts.sum()) > self.rows

    def with_texts(self, texts: Mapping[Label, str]) -> Classes:
        """A copy with these texts set. Labels that are not yet classes are added at the end, sorted."""
        given = list(texts)
        new = sorted((given[i] for i in np.flatnonzero(self.ids(given) < 0)), key=_order)
        counts = None if self.counts is None else np.pad(self.counts, (0, len(new)))
        more = Classes([*self.labels, *new] if new else self.labels, counts, self.rows)
        names = [*(self.texts or [""] * len(self)), *[""] * len(new)]
        for index, text in zip(more.ids(given), texts.values(), strict=True):
            names[index] = text
        return dataclasses.replace(more, texts=names)

    @functools.cached_property
    def has_text(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.texts is None else np.fromiter(map(bool, self.texts), bool)

    @property
    def untrained(self) -> np.ndarray:
        """The ids of those that have a text, but no training row."""
        return np.flatnonzero(self.has_text & (self.counts == 0))

    @functools.cached_property
    def _by_text(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index in np.flatnonzero(self.has_text).tolist():
            found.setdefault(_plain((self.texts or ())[index]), []).append(index)
        return found

    def called(self, texts: Iterable[str]) -> Ragged:
        """For each text, the ids of the classes with that same text, ignoring differences in spacing."""
        return Ragged.of([self._by_text.get(_plain(text), ()) for text in texts], np.int32)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        ids = {str(label): index for index, label in enumerate(self.labels)}
        for label, index in list(ids.items()):  # A stored run's labels may not be normalised.
            for normal in normalised([label]):
                ids.setdefault(str(normal), index)
        return ids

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
    def _by_spelling(self) -> dict[object, list[Label]]:
        found: dict[object, list[Label]] = {}
        for label in self.labels:
            found.setdefault(_without_spelling(label), []).append(label)
        return found

    @property
    def tells_spellings_apart(self) -> bool:
        """Whether two of them are lookalikes, such as 007 and 7."""
        return not isinstance(self.labels, range) and len(self._by_spelling) < len(self)

    def lookalikes(self, label: Label) -> list[Label]:
        """The classes that are the same number as this label, or the same words in any case."""
        if not isinstance(self.labels, range):
            return self._by_spelling.get(_without_spelling(label), [])
        value = number_of(label)
        return [int(value)] if value is not None and 0 <= value < len(self) and value == int(value) else []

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


def _order(label: Label) -> tuple[bool, Label]:
    return isinstance(label, str), label


def _without_spelling(label: Label) -> object:
    value = number_of(label)
    return value if value is not None else _plain(unicodedata.normalize("NFKC", str(label))).casefold()


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
