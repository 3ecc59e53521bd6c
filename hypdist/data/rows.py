"""What the readers are told, and what they give."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hypdist.choices import Format, Json, RowKind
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

Label = str | int
"""Two labels are the same if they are written the same: 7 and "7", but not "007"."""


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


class Row(NamedTuple):
    labels: list[Label]
    content: Any
    """A text, a `Sparse`, a `Locator`, or a float32 vector."""
    classes: int | None = None
    """The label count in the file's header, or the width of its label matrix."""
    declared: Declared = Declared()
    id: Json = None
    """What its answer is to be known by."""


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


_LABEL_COLUMNS = ("label", "labels", "target_ind", "class", "category", "tags")
TEXT_COLUMNS = ("text", "title", "content", "sentence", "description")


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
    """The column of images' paths, from the table's folder. Default: path, in a CSV or TSV with no text."""
    label_separator: str | None = None
    """What stands between the labels in one cell."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(ReadingOptions):
    """With what the run or the command adds to the user's options."""

    literal: bool = False
    """Whether labels, delimiters and line ends are taken at face value, as the rows of some runs were."""
    feature_columns: Sequence[str] = ()
    """Those that the model was trained on."""
    inherited: bool = False
    """Whether the column options are the run's, and so may not suit this file."""
    keep_blank: bool = False
    """Whether a blank line is a row."""
    images: bool = False
    """Whether the model takes images, so that a plain line is a path."""
    id_column: str | None = None

    def wanted(self, labelled: bool) -> list[Sequence[str]]:
        """The columns to read, the labels' first, each as the names that it may have."""
        labels = _LABEL_COLUMNS if self.label_column is None else [self.label_column]
        texts = [[name] for name in self.text_column.split(",")] if self.text_column else [TEXT_COLUMNS]
        return [labels, *texts] if labelled else [*texts]


def numbered(wanted: list[Sequence[str]]) -> bool:
    """Whether the columns are given by position, for a table with no header."""
    return all(options[0].isdecimal() and int(options[0]) > 0 for options in wanted)


def column_name(cell: str) -> str:
    return cell.strip('\ufeff" \xa0').lower()


def find_columns(wanted: list[Sequence[str]], header: Sequence[str], where: str) -> list[int | None]:
    """The position in `header` of each wanted column, whatever its case."""
    names = [column_name(cell) for cell in header]
    found = [next((name for name in map(column_name, options) if name in names), None) for options in wanted]
    for name in found:
        if name is not None and names.count(name) > 1:
            raise UsageError(f"{where} has {names.count(name)} columns named {name!r}; rename all but one")
    return [None if name is None else names.index(name) for name in found]


def missing_columns(wanted: list[Sequence[str]], where: str, found: str) -> UsageError:
    names = " and ".join(repr(options[0]) for options in wanted)
    return UsageError(f"{where} needs {names}, or --label-column and --text-column to name others; {found}")
