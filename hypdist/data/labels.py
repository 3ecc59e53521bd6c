"""Labels, in the shapes that people hold them."""

from __future__ import annotations

import decimal
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from hypdist.data.rows import Label, Reading, as_label
from hypdist.errors import UsageError

SAMPLE = 1000
"""The rows that decide whether lists are those of a label matrix."""

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?")
# A label with a weight, such as cat::0.5 or 7::2.
_WEIGHTED = re.compile(r"[^:]+::[0-9]*\.[0-9]+(?:[,;| ].*)?|[0-9]+::[0-9]+")
# One item of a printed list, with a group for each form: 'cat', "cat", and 7 or 7.0.
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)"|(?<![\w.])(-?[0-9]++)(?:\.0?)?""")
# An item, bare or as NumPy prints a scalar: np.int64(7).
_WRAPPED = rf"(?:{_ITEM.pattern}|np\.\w+\((?:{_ITEM.pattern})\))"
# Items with commas or spaces between, in [ ], or in ( ) or { } if the first is quoted.
_LIST = re.compile(rf"""(?:\[|[({{](?=['"]))\s*+(?:{_WRAPPED}(?:\s*+,\s*+|\s++|(?=.\Z)))*+[\])}}]""")
_BITS = (0, 1, "0", "1")


def normalised(labels: Iterable[Label]) -> list[Label]:
    """Labels from every source go through this: trimmed, in Unicode's composed form, and not empty."""
    trimmed = (unicodedata.normalize("NFC", one).strip() if isinstance(one, str) else one for one in labels)
    return [label for label in trimmed if label != ""]


def checked_label(value: object, where: str) -> Label:
    """`value` as a label. Raises unless it is an integer, or a string that UTF-8 can encode.

    A whole float counts as its integer, since data frames turn an integer column with gaps into floats.
    """
    if isinstance(value, str) and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)):
        return value
    if type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) <= 2**53):
        return int(value)
    raise UsageError(f"{where}: a label must be a string or an integer, not {value!r:.60}")


def typed_labels(value: Any, where: str) -> list[Label]:
    """The labels in a Python value: one label, a collection of them, or a missing value such as None or NaN.

    Booleans are allowed only in a collection, which may be a row of a label matrix.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    several = isinstance(value, list | tuple | set | frozenset)
    values = (one.item() if hasattr(one, "item") else one for one in (value if several else [value]))
    return [
        one if several and isinstance(one, bool) else checked_label(one, where)
        for one in values
        if one is not None and (one == one) is True  # Neither NaN nor pandas' NA equals itself.
    ]


def in_cell(cell: str, column: str, reading: Reading, where: str) -> list[Label]:
    """The labels in a table's cell, which may be a list as Python, NumPy or JSON print one.

    `column` is the column's name. A plural one, labels or tags, suggests that a cell may hold several.
    """
    separator = reading.label_separator
    if not reading.exact_labels and cell.startswith(("[", "(", "{")) and separator in (None, ",", " ", ", "):
        if _LIST.fullmatch(cell) and (cell[0] != "[" or cell[-1] == "]"):
            return [_item(*found.groups()) for found in _ITEM.finditer(cell)]
        if re.fullmatch(r"""\[.*['",].*\]""", cell):
            raise UsageError(
                f"{where}: {cell[:60]!r} looks like a list that is not of quoted texts or whole numbers; "
                "write a|b and pass --label-separator '|', or pass --exact-labels to keep this cell whole"
            )
    if separator:
        return [label for part in cell.split(separator) if (label := part.strip())]
    may_be_several = column in ("labels", "tags") and not (reading.label_column or reading.exact_labels)
    if may_be_several and not set(",;| ").isdisjoint(cell):
        raise UsageError(
            f"{where}: {cell[:60]!r} may be one label or several; pass --label-separator, "
            "or --exact-labels to keep each cell whole"
        )
    return [cell] if cell else []


def _item(single: str | None, double: str | None, number: str | None) -> Label:
    if number is not None:
        return as_label(number)
    text = single or double or ""
    if "\\" not in text:
        return text
    text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON escapes in pairs.


def refuse_weights(labels: Iterable[Label], where: str) -> None:
    for label in labels:
        if isinstance(label, str) and "::" in label and _WEIGHTED.fullmatch(label):
            raise UsageError(f"{where}: {label[:60]!r} is a label with a weight; remove the weights")


def number_of(label: Label) -> decimal.Decimal | None:
    """What 7, +7, 07 and 7.0 have in common."""
    return decimal.Decimal(label) if isinstance(label, int) or _NUMBER.fullmatch(label) else None


def without_padding(labels: list[Label]) -> list[Label]:
    """Drops the −1s that pad the end of a list. A lone −1 stays: it may be a binary task's negative class."""
    end = len(labels)
    while len(labels) > 1 and end and labels[end - 1] in (-1, "-1"):
        end -= 1
    return [int(label) if isinstance(label, bool) else label for label in labels[:end]]


def matrix_width(rows: Iterable[Sequence[Label]], where: str, classes: int | None = None) -> int | None:
    """The width of these lists if they are the rows of a matrix of 0 and 1, or None if they list labels.

    A list of labels has no repeats, so three or more 0s and 1s must be a matrix's row. Only [0, 1] and [1, 0]
    can be either. If every row is one of those it raises, unless the count of `classes` rules out a matrix.
    """
    width, certain = None, False
    for row in rows:
        if len(row) != (width := width or len(row)) or width < 2 or not all(one in _BITS for one in row):
            return None
        certain = certain or width > 2 or row[0] == row[1] or isinstance(row[0], bool)
    if width and not certain and classes in (None, 2):
        raise UsageError(
            f"{where}: every row's labels are 0 and 1, which may also be a matrix of two classes; "
            "give the label itself, or true and false"
        )
    return width if certain else None


def marked(row: Sequence[Label], width: int, where: str) -> list[Label]:
    """The columns that are set, in a row of such a matrix."""
    if row and (len(row) != width or not all(one in _BITS for one in row)):
        raise UsageError(f"{where}: expected {width} zeros and ones, as in the first rows, not {row!r:.60}")
    return [column for column, one in enumerate(row) if one in (1, "1")]
