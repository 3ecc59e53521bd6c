"""A text a line: plain, or in fastText's format, where each label is a word that starts with __label__."""

from __future__ import annotations

import re

from hypdist.data.files import Line, TextFile
from hypdist.data.rows import Reading, Row, UnparsedRows
from hypdist.errors import UsageError

LABEL = re.compile(r"(?<!\S)__label__(\S*)")


def read(file: TextFile, reading: Reading, labelled: bool) -> UnparsedRows:
    """A carriage return inside a line is part of its text."""

    def parse(numbered: Line) -> Row:
        number, line = numbered
        parts = LABEL.split(line)
        labels, text = parts[1::2], "".join(parts[::2]).strip()
        if "" in labels:
            raise UsageError(f"{file.path}, line {number}: __label__ needs a name right after it")
        if "\r__label__" in line:
            raise UsageError(
                f"{file.path}, line {number}: a carriage return seems to end a row, and other rows end in a "
                "line feed; save the file with one kind of line ending"
            )
        return Row([*labels], text, columns=[("text", text)] if reading.keep_columns else ())

    return UnparsedRows(file.filled_lines() if labelled else file.lines, parse)


def read_plain(file: TextFile, reading: Reading, labelled: bool) -> UnparsedRows:
    """Any line ending ends a text."""
    return read(file.split_at_carriage_returns(), reading, labelled)
