"""Splitting the lines of a CSV or TSV file into cells, with the standard library's parser.

pyarrow's parser reads in blocks, where `predict` must answer a pipe line by line. It also joins the rows of
a plain dump whose texts have quotation marks; tests/data/test_delimited.py shows that.
"""

from __future__ import annotations

import collections
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hypdist.data.files import Line
from hypdist.data.rows import MAX_LINE

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
NO_DELIMITER = "\x1f"
"""For a table of one column, whose cells are whole lines."""

_CARRIAGE_RETURN = "\ufdd0"
"""A Unicode noncharacter that replaces a carriage return, at which the csv module would end the row."""
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


class Cells(NamedTuple):
    """One row of a table."""

    line: int
    """The number of its first line."""
    values: list[str]
    """Unquoted and trimmed."""
    lines: Sequence[Line] = ()
    """Those that it spans, if a quoted cell makes them several."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.values))


def split(lines: Iterable[Line], delimiter: str) -> Iterator[Cells]:
    """Parses lines into rows of cells.

    A line whose quoting is not valid CSV is split at every delimiter, and keeps its stray quotation marks.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    unread, put_back = iter(lines), collections.deque[Line]()

    def next_line() -> Line | None:
        return put_back.popleft() if put_back else next(unread, None)

    def from_first(taken: list[Line]) -> Iterator[str]:
        """The first line, and as many more as the parser asks for, which it adds to `taken`."""
        yield taken[0][1].replace("\r", _CARRIAGE_RETURN)
        while line := next_line():
            taken.append(line)
            yield line[1].replace("\r", _CARRIAGE_RETURN)

    while first := next_line():
        number, text = first
        if '"' not in text:
            yield Cells(
                number, [cell.strip() for cell in text.split(None if delimiter == " " else delimiter)]
            )
            continue
        taken = [first]
        try:
            cells = next(
                csv.reader(from_first(taken), delimiter=delimiter, skipinitialspace=True, strict=True)
            )
        except csv.Error:
            put_back.extendleft(reversed(taken[1:]))
            yield Cells(number, [_unquoted(cell.strip()) for cell in text.split(delimiter)])
        else:
            values = [cell.replace(_CARRIAGE_RETURN, "\r").strip() for cell in cells]
            yield Cells(number, values, taken if len(taken) > 1 else ())


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell


def is_prose(line: str, delimiter: str, after_cell: int = 0) -> bool:
    """Whether the delimiter is a comma or semicolon with a space after it, as in a sentence.

    Only one is looked at: that which follows the cell `after_cell`, counted from 0.
    """
    following = _QUOTED.sub('""', line).split(delimiter)[after_cell + 1 : after_cell + 2]
    return delimiter in ",;" and "".join(following).startswith(" ")
