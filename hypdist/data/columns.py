"""The names of a file's columns."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from hypdist.errors import UsageError

LABEL_COLUMNS = ("label", "labels", "target_ind", "class", "category", "tags")
TEXT_COLUMNS = ("text", "title", "content", "sentence", "description")
IMAGE_COLUMNS = ("path", "image", "file", "filename", "file_name", "filepath", "image_path")
USUAL_NAMES = frozenset((*LABEL_COLUMNS, *TEXT_COLUMNS, *IMAGE_COLUMNS))

_NAMING_WORDS = USUAL_NAMES | {
    *("id", "uid", "key", "code", "index", "name", "target", "tag", "topic", "type", "intent", "sentiment"),
    *("body", "note", "notes", "review", "comment", "message", "query", "question", "summary", "desc"),
    *("input", "output", "child", "parent", "column", "x", "y"),
}

Wanted = list[Sequence[str]]
"""Some columns, each as the names that it may have, the likeliest first."""


def column_name(cell: str) -> str:
    """The form in which names are compared."""
    return unicodedata.normalize("NFC", cell).strip('\ufeff" \xa0').lower()


def is_column_name(cell: str) -> bool:
    """Whether it reads like a header's cell, such as "Review Text" or "product_id"."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell[:60]).lower())
    return 0 < len(words) <= 2 and words[-1] in _NAMING_WORDS


def numbered(wanted: Wanted) -> bool:
    """Whether the columns are given by position, for a table with no header."""
    return all(options[0].isdecimal() and int(options[0]) > 0 for options in wanted)


def find_columns(wanted: Wanted, header: Sequence[str], where: str) -> list[int | None]:
    """The position in `header` of each wanted column, whatever its case."""
    names = [column_name(cell) for cell in header]
    found = [next((name for name in map(column_name, options) if name in names), None) for options in wanted]
    for name in found:
        if name is not None and names.count(name) > 1:
            raise UsageError(f"{where} has {names.count(name)} columns named {name!r}; rename all but one")
    return [None if name is None else names.index(name) for name in found]


def missing_columns(wanted: Wanted, where: str, found: str) -> UsageError:
    names = " and ".join(repr(options[0]) for options in wanted)
    return UsageError(f"{where} needs {names}, or --label-column and --text-column to name others; {found}")
