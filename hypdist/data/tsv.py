"""Tab-separated files of texts and their labels."""

from __future__ import annotations

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hypdist.errors import UsageError

STDIN = Path("-")

# A field counts as quoted only if its quote closes at its end. That reads a spreadsheet's quoting, and
# also a plain dump in which a text merely starts with a quotation mark, which the csv module cannot.
_FIELD = re.compile(r'(?:"((?:[^"]|"")*+)"|([^\t\n]*))([\t\n])')

_TITLE_ROWS = 10
"""How far down the header may stand."""


class Examples(NamedTuple):
    labels: list[str]
    texts: list[str]


def read_examples(path: Path) -> Examples:
    """The `label` and `text` columns, in file order. Other columns and blank rows are passed over."""
    examples = Examples([], [])
    for line, (label, text) in _columns(path, _content(path), ("label", "text")):
        if not label:
            raise UsageError(f"{path}, line {line}: the label is empty; give the row one, or remove it")
        examples.labels.append(label)
        examples.texts.append(text)
    if not examples.labels:
        raise UsageError(f"{path} has a header but no rows")
    return examples


def read_texts(path: Path) -> list[str]:
    """The `text` column; or, from input with no tab and no header, each line that is not blank."""
    content = _content(path)
    lines = [line.strip() for line in content.split("\n") if line.strip()]
    first_cells = {_name(cell) for line in lines[:1] for cell in re.split("[,;|]", line)}
    if not lines or ("\t" not in content and first_cells.isdisjoint({"label", "text"})):
        return lines
    return [text for _, (text,) in _columns(path, content, ("text",))]


def _content(path: Path) -> str:
    try:
        with open(
            sys.stdin.fileno() if path == STDIN else path, encoding="utf-8-sig", closefd=path != STDIN
        ) as file:
            content = file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    return unicodedata.normalize("NFC", content) + "\n"


def _name(cell: str) -> str:
    return cell.strip('\ufeff" ').lower()


def _rows(path: Path, content: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its first line."""
    start = line = 1
    cells: list[str] = []
    for match in _FIELD.finditer(content):
        quoted, plain, end = match.groups()
        if quoted and "\n" in quoted and "\t" in quoted:
            raise UsageError(
                f"{path}, line {line}: a quotation mark opens a field that runs over what look like further "
                'rows; if the mark belongs to the text, quote the whole field and write the mark as ""'
            )
        cells.append((plain if quoted is None else quoted.replace('""', '"')).strip())
        line += match[0].count("\n")
        if end == "\n":
            if any(cells):
                yield start, cells
            start, cells = line, []


def _columns(path: Path, content: str, wanted: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    rows = _rows(path, content)
    for _, cells in itertools.islice(rows, _TITLE_ROWS):
        header = [_name(cell) for cell in cells]
        if set(wanted) <= set(header):
            break
    else:
        first = content.strip().partition("\n")[0]
        raise UsageError(
            f"{path} needs a header line that names {' and '.join(map(repr, wanted))}, with tabs between "
            f"the columns; {f'it starts with {first[:80]!r}' if first else 'it is empty'}"
        )
    for name in wanted:
        if header.count(name) > 1:
            raise UsageError(f"{path} has {header.count(name)} columns named {name!r}; rename all but one")
    positions = [header.index(name) for name in wanted]
    width = max(i for i, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if len(cells) <= max(positions) or any(cells[width:]):
            raise UsageError(
                f"{path}, line {line}: expected {width} tab-separated fields and found {len(cells)}; "
                "a field that holds a tab or a line break needs quotes around it"
            )
        if [_name(cell) for cell in cells] != header:  # Files joined with cat repeat their header.
            yield line, [cells[position] for position in positions]
