"""Finding a table's header, below any title rows; or, for a table without one, its delimiter."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hypdist.data.columns import USUAL_NAMES, Wanted, column_name, is_column_name
from hypdist.data.files import Line
from hypdist.data.formats.cells import DELIMITERS, Cells, is_prose, split
from hypdist.data.rows import Reading


class Header(NamedTuple):
    row: Cells
    delimiter: str
    is_prose: bool
    below: list[Cells]
    """The rows that follow it among the file's first lines."""

    @property
    def width(self) -> int:
        return len(self.row.values)

    @property
    def fits_a_row(self) -> bool:
        return any(len(row.values) == self.width for row in self.below)


def find(top: list[Line], wanted: Wanted) -> Header | None:
    """The first row that names the wanted columns, and has nothing but title rows above it."""
    found, texts = [], dict(top)
    for delimiter in DELIMITERS:
        rows = list(split(top, delimiter))
        for index, row in enumerate(rows):
            names = set(map(column_name, row.values))
            if not all(names.intersection(map(column_name, options)) for options in wanted):
                continue
            header = Header(row, delimiter, is_prose(texts[row.line], delimiter), rows[index + 1 :])
            if not index or _are_titles(rows[:index], header, texts):
                found.append(header)
    found.sort(key=lambda header: (header.row.line, -header.width))
    if found and found[0].width == 1:  # It may be a title that happens to be a column's name.
        for wider in found:
            if wider.width > 1 and wider.below and all(len(row.values) == wider.width for row in wider.below):
                return wider
    return found[0] if found else None


def _are_titles(above: list[Cells], header: Header, texts: dict[int, str]) -> bool:
    """A title has fewer cells than the table, is a sentence, or is set apart from a plain header."""
    if any(cell.isdecimal() for cell in header.row.values):
        return False
    is_set_apart = header.row.line > above[-1].line + 1 or not above[-1].filled
    if is_set_apart and len(USUAL_NAMES.intersection(map(column_name, header.row.values))) > 1:
        return True
    return all(
        row.filled < header.row.filled
        or _is_delimiter_note(texts[row.line])
        or (is_prose(texts[row.line], header.delimiter) and not header.is_prose)
        for row in above
    )


def _is_delimiter_note(line: str) -> bool:
    """Excel's, such as sep=;"""
    return bool(re.fullmatch(r"sep=.\s*", line))


def first_row(top: list[Line]) -> list[Line]:
    """The lines `top` from the first row of data on, for a table whose columns are given by number.

    It skips Excel's sep= line, and a header that has the columns label and text.
    """
    while len(top) > 1 and (_is_delimiter_note(top[0][1]) or find(top[:1], [["label"], ["text"]])):
        top = top[1:]
    return top


def delimiter_of(path: Path, top: list[Line], columns: int, reading: Reading) -> str | None:
    """That of a table with no header and at least so many columns. None if its first line has none."""
    widths = {one: [len(row.values) for row in split(top, one)] for one in ("\t", ";", "|", ",", " ")}
    found = [one for one in DELIMITERS if widths[one][0] > 1]
    # In order, each test narrows the candidates, unless none passes it.
    preferences: Sequence[Callable[[str], bool]] = (
        lambda one: min(widths[one]) > 1,  # It splits every row.
        lambda one: one == "\t",
        # It cuts no quoted text of the first row in two.
        lambda one: not any(cell.count('"') % 2 for cell in next(split(top, one)).values),
        lambda one: one != reading.label_separator,
        lambda one: not any(is_prose(line, one) for _, line in top),
    )
    for is_preferred in preferences:
        found = list(filter(is_preferred, found)) or found
    if len(found) > 1:
        reading.doubt(
            f"{path}, line {top[0][0]}: the columns may be split at the {DELIMITERS[found[0]]} or at the "
            f"{DELIMITERS[found[1]]}; add a header line, or pass --label-separator if one parts the labels"
        )
    if found:
        return min(found, key=list(widths).index)
    # Lists of images often have only a space between the path and the label. A text would be cut at one.
    return " " if reading.image_column and 1 < widths[" "][0] >= columns else None


def seems_a_header(first: Cells, others: list[Cells], positions: list[int]) -> bool:
    """Whether the first row of a table that should have no header is unlike the rest, as a header is."""
    if first.values == list(map(str, range(max(2, len(first.values))))):  # A data frame's unnamed columns.
        return True
    others = [row for row in others if len(row.values) == len(first.values)]

    def stands_out(position: int) -> bool:
        cell, column = first.values[position], [row.values[position] for row in others]
        if cell in column:
            return False
        if is_column_name(cell):
            return True
        has_digit = [any(map(str.isdecimal, one)) for one in (cell, *column)]
        if column and not has_digit[0] and all(has_digit[1:]):
            return True
        others_repeat = len(column) > 3 and len(set(column)) <= len(column) / 2  # As labels do.
        others_are_longer = bool(column) and all(len(one.split()) > len(cell.split()) for one in column)
        return len(cell.split()) <= 2 and (others_repeat or others_are_longer)

    chosen = [position for position in positions if position < len(first.values)]
    if len(chosen) == 1:  # One odd cell proves little.
        chosen = list(range(len(first.values)))
        return any(map(is_column_name, first.values)) and all(map(stands_out, chosen))
    return all(map(stands_out, chosen))
