"""CSV and TSV: tables with a tab, comma, semicolon or bar between their columns.

pyarrow reads a quotation mark either always or never as quoting. So it drops marks, or silently joins rows,
in a plain dump, or else misreads a spreadsheet's file; tests/data/test_delimited.py shows both. It also
reads in blocks, where `predict` must answer a pipe line by line.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.labels import in_cell
from hypdist.data.rows import (
    MAX_LINE,
    Reading,
    Row,
    UnparsedRows,
    column_name,
    find_columns,
    missing_columns,
    numbered,
)
from hypdist.errors import UsageError

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}

TITLE_ROWS = 10
"""How far down the header may stand, not counting blank lines."""

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_IN_QUOTES = re.compile(r'(?:[^"]++|"")*+')

Cells = tuple[int, list[str]]
"""A row, with the number of its first line."""


def peek(path: Path, literal: bool = False) -> tuple[list[Line], Iterator[Line]]:
    """A file's first lines that are not blank, and all its lines. It does not wait for a pipe that pauses."""
    piped, lines = path == files.STDIN, files.lines(path, literal)
    groups = files.as_available(lines, 1000, 0.2) if piped else ([line] for line in lines)
    taken: list[Line] = []
    top: list[Line] = []
    for group in groups:
        taken += group
        top += (line for line in group if line[1].strip())
        if len(top) >= (1 if piped else TITLE_ROWS):
            break
    return top[:TITLE_ROWS], itertools.chain(taken, itertools.chain.from_iterable(groups))


def has_header(top: Iterable[str], wanted: list[Sequence[str]]) -> bool:
    return header_of(enumerate(top), wanted) is not None


def header_of(top: Iterable[Line], wanted: list[Sequence[str]]) -> tuple[int, str] | None:
    """The header's line number and delimiter. The usual names come first, in case a title looks like one."""
    for names, (number, line), delimiter in itertools.product(
        ([options[:1] for options in wanted], wanted), top, DELIMITERS
    ):
        cells = [column_name(cell) for cell in line.rstrip("\n").split(delimiter)]
        if all(any(column_name(name) in cells for name in options) for options in names):
            return number, delimiter
    return None


def read(
    path: Path, top: list[Line], lines: Iterator[Line], reading: Reading, labelled: bool
) -> UnparsedRows:
    wanted = reading.wanted(labelled)
    ids = [[reading.id_column]] if reading.id_column else []
    names, rows = columns(path, top, lines, [*wanted, *ids], reading, labelled)

    def parse(row: Cells) -> Row:
        number, cells = row
        labels = in_cell(cells[0], names[0], reading, f"{path}, line {number}") if labelled else []
        return Row(labels, " ".join(cells[labelled : len(wanted)]), id=cells[-1] if ids else None)

    return UnparsedRows(rows, parse)


def columns(
    path: Path,
    top: list[Line],
    lines: Iterator[Line],
    wanted: list[Sequence[str]],
    reading: Reading,
    labelled: bool = True,
) -> tuple[list[str], Iterator[Cells]]:
    """The names of the wanted columns, and each row's cells in them. Numbers stand for a missing header."""
    header: list[str] = []
    positions: list[int] = []

    def rows_of(lines: Iterator[Line], delimiter: str) -> Iterator[Cells]:
        return files.without_blanks(path, _rows(path, lines, delimiter, labelled), bool, reading, labelled)

    if numbered(wanted) and top:
        if not reading.literal:
            top, lines = _from_first_row(top, lines)
        delimiter, positions = delimiter_of(path, top, reading), [int(options[0]) - 1 for options in wanted]
        first = next(rows := rows_of(lines, delimiter), (0, []))
        rows, width = itertools.chain([first], rows), max(len(first[1]), max(positions) + 1)
        least = max(positions) + 1
        if not reading.literal:  # With no header, only the rows' agreement shows that a text is whole.
            least = max(least, max((i + 1 for i, cell in enumerate(first[1]) if cell), default=0))
            _require_whole_text(path, top, delimiter, max(positions))
    elif found := header_of(top, wanted):
        start, delimiter = found
        rows = rows_of(itertools.dropwhile(lambda line: line[0] < start, lines), delimiter)
        header = [column_name(cell) for cell in next(rows)[1]]
        positions = [at for at in find_columns(wanted, header, str(path)) if at is not None]
        width = max(i for i, name in enumerate(header) if name) + 1
        least = max(positions, default=0) + 1
    if len(positions) < len(wanted):
        beginning = f"it starts with {top[0][1].strip()[:80]!r}" if top else "it is empty"
        remedy = "" if labelled else ". If each line is one text, pass --format lines"
        raise missing_columns(wanted, f"the header line of {path}", beginning + remedy)

    def chosen() -> Iterator[Cells]:
        for number, cells in rows:
            cells = cells or [""] * width
            if len(cells) < least or any(cells[width:]):
                kind = DELIMITERS[delimiter]
                raise UsageError(
                    f"{path}, line {number}: expected {width} {kind}-separated fields and found "
                    f"{len(cells)}; a field that holds a {kind} or a line break needs quotes around it"
                )
            # Files joined with cat repeat their header.
            repeated = header and column_name(cells[0]) == header[0] and [*map(column_name, cells)] == header
            if not repeated or (len(header) == 1 and not labelled):  # A text may be the word "text".
                yield number, [cells[position] for position in positions]

    return [header[position] if header else "" for position in positions], chosen()


def whole_rows(top: list[Line]) -> list[Line]:
    """Up to a quoted field that goes on in the next line, which would not look like a row."""
    for index, (number, line) in enumerate(top):
        if line.count('"') % 2 and re.search(r'(^|[\t,;|] ?)"', line):
            return [*top[:index], (number, line.rstrip("\n") + '"\n')]
    return top


def _from_first_row(top: list[Line], lines: Iterator[Line]) -> tuple[list[Line], Iterator[Line]]:
    """Columns may be given by number though there is a header, or Excel's note of the delimiter."""
    while len(top) > 1 and (re.match(r"sep=.\s*$", top[0][1]) or header_of(top[:1], [["label"], ["text"]])):
        top = top[1:]
    return whole_rows(top), itertools.dropwhile(lambda line: line[0] < top[0][0], lines)


def split(line: str, delimiter: str) -> list[str]:
    """A line's fields, roughly, and without what is in quotes."""
    return _QUOTED.sub('""', line.rstrip("\n")).split(delimiter)


def is_prose(line: str, delimiter: str) -> bool:
    """A sentence has a space after its first comma or semicolon, and a table seldom does."""
    return delimiter in ",;" and "".join(split(line, delimiter)[1:2]).startswith(" ")


def delimiter_of(path: Path, top: list[Line], reading: Reading) -> str:
    """For a table with no header."""
    if reading.literal:
        return next((delimiter for delimiter in "\t;|" if all(delimiter in line for _, line in top)), ",")
    found = [one for one in DELIMITERS if all(len(split(line, one)) > 1 for _, line in top)]
    found = [one for one in found if one != reading.label_separator] or found
    found = [one for one in found if not any(is_prose(line, one) for _, line in top)] or found
    if len(found) > 1 and "\t" not in found:
        raise UsageError(
            f"{path}, line {top[0][0]}: the columns may be split at the {DELIMITERS[found[0]]} or at the "
            f"{DELIMITERS[found[1]]}; add a header line, or pass --label-separator if one parts the labels"
        )
    return found[0] if found else "\t" if "\t" in top[0][1] else ","


def _require_whole_text(path: Path, top: list[Line], delimiter: str, last: int) -> None:
    for number, line in top:
        if is_prose(delimiter.join(split(line, delimiter)[last:]), delimiter) and not is_prose(
            line, delimiter
        ):
            raise UsageError(
                f"{path}, line {number}: the text seems to go on after a {DELIMITERS[delimiter]}; "
                "put quotes around it, or add a header line"
            )


def _rows(path: Path, lines: Iterator[Line], delimiter: str, labelled: bool) -> Iterator[Cells]:
    """Each row. A blank one has no cells.

    A field counts as quoted only if its quote closes at its end. That reads a spreadsheet's quoting, and
    also a plain dump in which a text merely starts with a quotation mark, which the csv module cannot.
    """
    gap = "" if delimiter == "\t" else " *"
    field = re.compile(rf'(?:{gap}"((?:[^"]++|"")*+)"{gap}|([^{delimiter}\n]*))([{delimiter}\n])')
    unclosed = re.compile(rf'{gap}"(?:[^"]++|"")*+\Z')
    ahead: collections.deque[Line] = collections.deque()

    def continuation() -> str:
        """The lines up to the next quotation mark that may close a field. They stay in `ahead`."""
        parts, size = [], 0
        for index in itertools.count():
            if index == len(ahead):
                ahead.extend(itertools.islice(lines, 1))
            if index == len(ahead) or size > MAX_LINE:
                return ""
            parts.append(line := ahead[-1 if index == len(ahead) - 1 else index][1])
            size += len(line)
            if not _IN_QUOTES.fullmatch(line):
                break
        return "".join(parts)

    while line := ahead.popleft() if ahead else next(lines, None):
        number, text = line
        cells, position = ([], 0) if '"' in text else (text.split(delimiter), len(text))
        while position < len(text):
            more = continuation() if unclosed.match(text, position) else ""
            match = field.match(text + more, position)
            assert match is not None
            quoted, position = match[1], match.end()
            if quoted is not None and more:
                if delimiter == "\t" and "\t" in quoted:
                    raise UsageError(
                        f"{path}, line {number}: a quotation mark opens a field that runs over other rows; "
                        'if the mark is text, quote the whole field and write the mark as ""'
                    )
                text += more
                for _ in range(more.count("\n")):
                    ahead.popleft()
            cells.append(match[2] if quoted is None else quoted.replace('""', '"'))
        cells = [cell.strip() for cell in cells]
        # Writers put "" for an empty text in a table of one column, to tell it from a blank line.
        yield number, cells if any(cells) or (not labelled and '"' in text) else []
