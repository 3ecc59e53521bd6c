"""What the readers are told, and what they give."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hypdist.choices import Format, Json, RowKind
from hypdist.data.columns import IMAGE_COLUMNS, LABEL_COLUMNS, TEXT_COLUMNS, Wanted
from hypdist.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

MAX_LINE = 2**24
"""Characters in a line, or in a text."""
MAX_FEATURES = 2**20
"""Features in a row."""
MAX_LABELS = 2**16
"""Labels in a row."""
MAX_ID = 2_000_000_000
"""Feature ids, and the counts in a header."""

KNOWN_NOTHING, KNOWN_PIECES, KNOWN_WORDS = range(3)
"""A row's familiarity, or how much of it a model saw in training.

In rising order: none of its features, only parts of its words, or at least one whole word or other feature.
"""

Label = str | int
"""Two labels of one file are the same if they are written the same: 7 and "7", but not "007"."""


class Sparse(NamedTuple):
    ids: np.ndarray  # int32
    values: np.ndarray  # float32


class Locator(NamedTuple):
    """Where an image is."""

    path: str
    record: int | None = None
    """Its number in an ArrayRecord file."""

    def __str__(self) -> str:
        return self.path if self.record is None else f"{self.path}, record {self.record}"

    def packed(self) -> bytes:
        return os.fsencode(self.path if self.record is None else f"{self.path}\0{self.record}")

    @classmethod
    def unpacked(cls, packed: bytes) -> Locator:
        path, _, record = os.fsdecode(packed).partition("\0")
        return cls(path, int(record) if record else None)


class Declared(NamedTuple):
    """What a source says of all its rows."""

    width: int | None = None
    """The count of sparse features, in a header or a matrix's shape."""
    columns: tuple[str, ...] = ()
    """The name of each dense feature."""
    numbered: bool = False
    """Whether labels and features are written as numbers, so that +1 is 1 and ids may start anywhere."""
    label_column: str | None = None
    content_columns: tuple[str, ...] = ()
    """Those that hold the text, or an image's path."""
    unread_columns: tuple[str, ...] = ()

    @classmethod
    def of_columns(cls, names: Iterable[str], label: str | None, content: Sequence[str]) -> Declared:
        unread = tuple(name for name in names if name and name != label and name not in content)
        return cls(label_column=label, content_columns=tuple(content), unread_columns=unread)

    @classmethod
    def from_json(cls, fields: list[Json]) -> Declared:
        values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
        return cls(*values)


class Row(NamedTuple):
    labels: list[Label]
    content: Any
    """A text, a `Sparse`, a `Locator`, or a float32 vector. None for a blank row of `predict`'s input."""
    classes: int | None = None
    """The label count in the file's header, or the width of its label matrix."""
    declared: Declared = Declared()
    id: Json = None
    """What identifies the row in `predict`'s output: the cells of its id columns, or an image's path."""
    columns: Sequence[tuple[str, Json]] = ()
    """The name and the value of each of its columns, if `Reading.keep_columns` asks for them."""

    @staticmethod
    def id_of(cells: list[Json]) -> Json:
        """From the cells of the id columns: none, one or several."""
        return cells[0] if len(cells) == 1 else cells or None


class UnparsedRows(NamedTuple):
    """A file's rows, told apart but not yet parsed, so that a process can pass over those of the others."""

    items: Iterable[Any]
    parse: Callable[[Any], Row]


def kind_of(content: str | Sparse | Locator | np.ndarray) -> RowKind:
    if isinstance(content, Locator):
        return "image"
    return "text" if isinstance(content, str) else "sparse" if isinstance(content, Sparse) else "dense"


def as_label(text: str) -> Label:
    """An integer, if that prints as `text` again."""
    digits = text.removeprefix("-")
    return int(text) if digits.isdecimal() and len(digits) < 19 and str(int(text)) == text else text


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How to read a file. The defaults work it out from the file."""

    format: Format | None = None
    """The files' format. Default: by name and first lines."""
    label_column: str | None = None
    """The labels' column: its name, or its number from 1 where there is no header. Default: label."""
    text_column: str | None = None
    """The text's column, or several with commas between. Default: text."""
    image_column: str | None = None
    """The column of images' paths, from the table's folder. Default: path, in a table with no text."""
    label_separator: str | None = None
    """What stands between the labels in one cell."""
    exact_labels: bool = False
    """Take each label as it is written: a cell is never a list, and 7 is not 7.0, nor cat Cat."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(ReadingOptions):
    """All that a reader is told: the user's options, and what the run or command adds. A run stores it."""

    trained_label: str | None = None
    """The column that training took its labels from. A later file must have it, unless told another."""
    trained_content: Sequence[str] = ()
    """Likewise for the text, or the images' paths."""
    feature_columns: Sequence[str] = ()
    """Likewise for numeric features."""
    takes: RowKind | None = None
    """What the model takes, if there is one yet."""
    inherited: bool = False
    """Whether the column options are the run's, and so need not apply to this file."""
    vetted: bool = False
    """Whether these are the rows of a resumed run from an older version, which accepted more.

    They are then read as they were: `doubt` does not raise, and labels are not normalised.
    """
    keep_blank: bool = False
    """Whether `predict` answers a blank row as it would an empty text. Otherwise its content is None."""
    id_column: str | None = None
    keep_columns: bool = False
    """Whether each `Row` has all its `columns`."""

    @property
    def content_column(self) -> str | None:
        return self.image_column or self.text_column

    @property
    def id_columns(self) -> list[str]:
        return self.id_column.split(",") if self.id_column else []

    def wanted(self, labelled: bool) -> Wanted:
        """The columns to read, the labels' first."""
        label = self.label_column or self.trained_label
        names = self.content_column.split(",") if self.content_column else self.trained_content
        usual = {"text": TEXT_COLUMNS, "image": IMAGE_COLUMNS, None: TEXT_COLUMNS + IMAGE_COLUMNS}
        content: Wanted = [[name] for name in names] or [usual.get(self.takes, TEXT_COLUMNS)]
        return [[label] if label else LABEL_COLUMNS, *content] if labelled else content

    def settled(self, declared: Declared) -> Reading:
        """A copy that requires the columns in `declared` of all later rows, unless some are set already."""
        return dataclasses.replace(
            self,
            trained_label=self.trained_label or declared.label_column,
            trained_content=list(self.trained_content or declared.content_columns),
        )

    def doubt(self, message: str) -> None:
        """Raises a `UsageError` for rows that parse but may be misread. If they are `vetted`, it returns."""
        if not self.vetted:
            raise UsageError(message)
