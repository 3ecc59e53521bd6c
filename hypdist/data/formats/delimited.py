"""CSV and TSV: tables with a tab, comma, semicolon or bar between their columns.

A table has a header, unless its columns are given by number. A row that does not fit it is refused.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from hypdist.data import files
from hypdist.data.columns import USUAL_NAMES, Wanted, column_name, find_columns, missing_columns, numbered
from hypdist.data.files import TextFile
from hypdist.data.formats import headers
from hypdist.data.formats.cells import DELIMITERS, NO_DELIMITER, Cells, is_prose, split
from hypdist.data.labels import in_cell
from hypdist.data.rows import Declared, Reading, Row, UnparsedRows
from hypdist.errors import UsageError

_SAMPLE = 100
"""The rows that a table's first one is compared with, where it should not be a header."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Iterating it gives each row with a cell for each column. Those of a blank row are empty."""

    file: TextFile
    reading: Reading
    delimiter: str
    header: list[str]
    """Its cells as they are written. Empty for a table without one."""
    width: int
    """The count of columns, without any empty ones at the end."""
    most: int
    """The count of cells in the header, or else in the first row, including empty ones at the end."""
    positions: list[int]
    """The index of each wanted column."""
    rows: Iterator[Cells]

    @classmethod
    def open(cls, file: TextFile, wanted: Wanted, reading: Reading, remedy: str = "") -> Table:
        """`remedy` is added to the error for a missing column."""
        if file.top and "\r" in file.top[0][1]:  # Its first line shows what ends this table's lines.
            file = file.split_at_carriage_returns()
        if file.top and numbered(wanted):
            return cls._open_by_position(file, [int(options[0]) - 1 for options in wanted], reading)
        header = headers.find(file.top, wanted)
        if header is None:
            found = f"it starts with {file.top[0][1].strip()[:200]!r}" if file.top else "it is empty"
            raise missing_columns(wanted, f"the header line of {file.path}", found + remedy)
        delimiter = header.delimiter if header.width > 1 or _is_tsv(file, reading) else NO_DELIMITER
        rows = split(file.lines_from(header.row.line), delimiter)
        names = next(rows).values
        positions = [at for at in find_columns(wanted, names, str(file.path)) if at is not None]
        return cls(file, reading, delimiter, names, _width(names), len(names), positions, rows)

    @classmethod
    def _open_by_position(cls, file: TextFile, positions: list[int], reading: Reading) -> Table:
        path, top, needed = file.path, headers.first_row(file.top), max(positions) + 1
        delimiter = headers.delimiter_of(path, top, needed, reading) or NO_DELIMITER
        rows = split(file.lines_from(top[0][0]), delimiter)
        first, where = next(rows), f"{path}, line {top[0][0]}"
        if len(first.values) < needed:
            remedy = "" if reading.takes is None else ". If each line is one text, pass --format lines"
            raise UsageError(f"{where}: expected {needed} columns and found {len(first.values)}{remedy}")
        for number, line in top:
            if is_prose(line, delimiter, needed - 1) and (needed == 1 or not is_prose(line, delimiter)):
                reading.doubt(
                    f"{path}, line {number}: the text seems to go on after a {DELIMITERS[delimiter]}; "
                    "put quotes around it, or add a header line"
                )
        width, rows = max(needed, _width(first.values)), itertools.chain([first], rows)
        most = len(first.values)
        return cls(file, reading, delimiter, [], width, most, positions, rows)

    def refusing_a_header(self) -> Table:
        """For columns given by number: raises if the first row looks like a header after all.

        The check consumes some rows, so go on with the table that it returns.
        """
        count = (
            len(list(split(headers.first_row(self.file.top), self.delimiter)))
            if self.file.is_piped
            else _SAMPLE
        )
        first, *others = sample = list(itertools.islice(self.rows, count))
        if headers.seems_a_header(first, others, self.positions):
            self.reading.doubt(
                f"{self.file.path}, line {first.line}: {', '.join(first.values)!r:.80} seems to be a header "
                "or a title, and columns given by number mean that there is none; give the columns' names, "
                "or start the file with another row"
            )
        return dataclasses.replace(self, rows=itertools.chain(sample, self.rows))

    def __iter__(self) -> Iterator[Cells]:
        names = list(map(column_name, self.header[: self.width]))
        known = USUAL_NAMES.union(names) - {""}
        for row in self.rows:
            values = row.values
            if not any(values):
                yield Cells(row.line, [""] * self.most)
                continue
            if len(values) != self.width or row.lines or "\r" in values[0]:
                self._require_fit(row)
                row = row._replace(values=(values + [""] * self.most)[: self.most])
            # In a table of one column, a text may be the word "text".
            may_be_header = len(names) > 1 and column_name(row.values[self.positions[0]][:200]) in known
            if not (may_be_header and self._repeats_header(row, names)):
                yield row

    def _require_fit(self, row: Cells) -> None:
        where, count = f"{self.file.path}, line {row.line}", len(row.values)
        kind = DELIMITERS.get(self.delimiter, "space")
        misfit = (
            f"{where}: expected {self.width} {kind}-separated fields and found {count}; a field that holds a "
            f"{kind} or a line break needs quotes around it"
        )
        if count <= max(self.positions) or any(row.values[self.width if self.header else self.most :]):
            raise UsageError(misfit)
        # A delimiter at the end of a row cannot have shifted a cell if the last of two columns is the text.
        harmless = self.width <= 2 and self.positions[-1] == self.width - 1
        if count < self.width or (count > self.most and not harmless):
            self.reading.doubt(misfit)
        if self.width == 1 and "\r" in row.values[0]:
            self.reading.doubt(
                f"{where}: a carriage return may end a row or be part of its text; save the file with one "
                "kind of line ending"
            )
        # Many programs write a TSV with no quoting at all. So if each line of a quoted, multi-line row has
        # enough fields to be a row itself, a stray quotation mark may have joined them.
        fields = [line.count("\t") + 1 for _, line in row.lines if line.strip()]
        if self.delimiter == "\t" and self.reading.format != "csv" and min(fields, default=0) >= self.width:
            self.reading.doubt(
                f"{where}: a quotation mark opens a field that runs over lines which may be rows. If the "
                "mark "
                'is text, quote the whole field and write the mark as ""; if it is quoting, pass --format csv'
            )

    def _repeats_header(self, row: Cells, names: list[str]) -> bool:
        """Files joined with cat repeat their header. Those with other columns are refused."""
        cells = list(map(column_name, row.values[: self.width]))
        if cells == names:
            return True
        filled = set(cells) - {""}
        mostly_ours = len(filled.intersection(names)) >= max(2, len(filled) / 2)
        if mostly_ours or (len(filled) > 1 and filled <= USUAL_NAMES.union(names, ["id"])):
            self.reading.doubt(
                f"{self.file.path}, line {row.line}: this seems to be a second header, with the columns "
                f"{', '.join(cells):.200} in place of {', '.join(names):.200}; keep the tables in separate "
                "files"
            )
        return False


def _width(cells: list[str]) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)


def _is_tsv(file: TextFile, reading: Reading) -> bool:
    return reading.format == "tsv" or (reading.format is None and files.suffix(file.path) == ".tsv")


def read(file: TextFile, reading: Reading, labelled: bool) -> UnparsedRows:
    wanted, ids = reading.wanted(labelled), [[name] for name in reading.id_columns]
    remedy = "" if labelled else ". If each line is one text, pass --format lines"
    table = Table.open(file, [*wanted, *ids], reading, remedy)
    if not table.header:
        table = table.refusing_a_header()
    names = table.header or [str(number + 1) for number in range(table.most)]
    # The positions are the label's (only if `labelled`), then the texts', then the ids'.
    label = table.positions[0]
    texts = table.positions[1 if labelled else 0 : len(wanted)]
    ids_at = table.positions[len(wanted) :]
    declared = Declared()
    if table.header:
        declared = Declared.of_columns(names, names[label] if labelled else None, [names[at] for at in texts])

    def parse(row: Cells) -> Row:
        cells, where = row.values, f"{file.path}, line {row.line}"
        return Row(
            in_cell(cells[label], column_name(names[label]), reading, where) if labelled else [],
            " ".join([cells[at] for at in texts]),
            declared=declared,
            id=Row.id_of([cells[at] for at in ids_at]),
            columns=list(zip(names, cells[: table.width], strict=False)) if reading.keep_columns else (),
        )

    return UnparsedRows((row for row in table if not labelled or any(row.values)), parse)
