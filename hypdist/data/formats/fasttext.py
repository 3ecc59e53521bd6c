"""fastText's format: a text a line, with each label as a word that starts with __label__."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.rows import Reading, Row, UnparsedRows
from hypdist.errors import UsageError

LABEL = re.compile(r"(?<!\S)__label__(\S*)")


def read(path: Path, lines: Iterator[Line], reading: Reading, labelled: bool) -> UnparsedRows:
    def parse(numbered: Line) -> Row:
        number, line = numbered
        parts = LABEL.split(line)
        if "" in parts[1::2]:
            raise UsageError(f"{path}, line {number}: __label__ needs a name right after it")
        if "\r__label__" in line:
            raise UsageError(
                f"{path}, line {number}: a carriage return seems to end a row, and other rows end in a line "
                "feed; save the file with one kind of line ending"
            )
        return Row([*parts[1::2]], "".join(parts[::2]).strip())

    return UnparsedRows(
        files.without_blanks(path, lines, lambda line: line.strip(), reading, labelled), parse
    )
