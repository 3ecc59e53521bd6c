"""Reading the files that describe the classes: their hierarchy, and their texts."""

from __future__ import annotations

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np

from hypdist.data import class_texts, formats
from hypdist.data.classes import Classes
from hypdist.data.columns import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Wanted,
    column_name,
    is_column_name,
    missing_columns,
    numbered,
)
from hypdist.data.files import TextFile
from hypdist.data.formats import headers
from hypdist.data.formats.cells import DELIMITERS, is_prose, split
from hypdist.data.formats.delimited import Table
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Label, Reading, as_label
from hypdist.errors import UsageError

_EDGE_COLUMNS: Wanted = [
    ("child", "child_id", "id", "code", "node", *LABEL_COLUMNS, "name"),
    ("parent", "parent_id", "parent_code"),
]
_NO_PARENT = {"NULL", "null", "None", "\\N", "nan", "NaN", "N/A", "#N/A", "<NA>"}
"""What databases and data frames write for a root's parent."""
_CLASS_COLUMNS = (*LABEL_COLUMNS, "code", "id", "label_id", "class_id", "category_id")
_NAME_COLUMNS = (*TEXT_COLUMNS, "name", "label_name", "class_name", "category_name")


def read_hierarchy(path: Path, reading: Reading, classes: Classes | None = None) -> Hierarchy:
    """From a table with `child` and `parent` columns, or with just those two and no header."""
    # The options for the training file's format and columns do not apply to this file.
    plain = Reading(vetted=reading.vetted, exact_labels=reading.exact_labels)
    file = TextFile.open(path, plain)
    if not file.top:
        raise UsageError(f"{path} needs children and their parents, and it is empty")
    has_header = headers.find(file.top, _EDGE_COLUMNS) is not None
    if has_header:
        table = Table.open(file, _EDGE_COLUMNS, plain)
    else:
        table = Table.open(_below_titles(file), [["1"], ["2"]], plain)
    edges, first_line = [], 0
    for row in table:
        child, parent = (row.values[position] for position in table.positions)
        if not child and any(row.values):
            raise UsageError(f"{path}, line {row.line}: the child is empty")
        if not has_header and any(row.values[2:]):
            raise UsageError(f"{path}, line {row.line}: name the hierarchy's columns child and parent")
        if child:
            edges.append((child, parent))
            first_line = first_line or row.line
    if not edges:
        raise UsageError(f"{path} has a header but no rows")
    if not has_header and _is_a_header(edges):
        plain.doubt(f"{path}, line {first_line}: name the hierarchy's columns child and parent")
    no_parent = _NO_PARENT.difference(child for child, _ in edges)
    edges = [(child, "" if parent in no_parent else parent) for child, parent in edges]
    hierarchy = Hierarchy.of(edges, str(path)).direct()
    if classes is not None:
        return hierarchy.for_classes(classes, plain, str(path))
    hierarchy.require_upright(np.empty(0, int), plain, str(path))
    return hierarchy


def _below_titles(file: TextFile) -> TextFile:
    """A hierarchy file that has no header, without the title lines at its top.

    A line with one cell is a title, unless a (child, parent) pair among the first lines has that name:
    then it is a root.
    """
    for delimiter in DELIMITERS:
        rows = list(split(file.top, delimiter))
        pairs = [row for row in rows if row.filled == 2]
        if pairs and all(len(row.values) > 1 for row in rows if row.line > pairs[0].line):
            named = {cell for row in pairs for cell in row.values}
            is_title = [row.filled < 2 and row.values[0] not in named for row in rows]
            start = rows[is_title.index(False)].line
            return TextFile(file.path, [line for line in file.top if line[0] >= start], file.lines)
    return file


def _is_a_header(edges: list[tuple[str, str]]) -> bool:
    """Whether the first pair seems to name the columns, and no other has its names."""
    seems_so = all(map(is_column_name, edges[0])) or any(
        re.match(r"(?i)parent(?![a-z])", one) for one in edges[0]
    )
    return seems_so and set(edges[0]).isdisjoint(itertools.chain(*edges[1:]))


def read_class_texts(path: Path, reading: Reading, classes: Classes) -> class_texts.Texts:
    """From rows of a label and a text; or, for classes that are numbers, from each one's text in order."""
    plain = Reading(vetted=reading.vetted, exact_labels=reading.exact_labels, takes="text")
    first = formats.paths_of(path)[0]
    has_columns = formats.format_of(first, plain) in ("csv", "tsv", "jsonl", "parquet")
    names = formats.column_names(first, plain)
    label, text = _named_columns(names, reading)
    if not has_columns or (label and text):
        pairs = _labelled(path, dataclasses.replace(plain, label_column=label, text_column=text))
    elif text and not label:
        pairs = _by_position(path, dataclasses.replace(plain, text_column=text), classes)
    elif formats.format_of(first, plain) in ("jsonl", "parquet"):
        found = ", ".join(map(repr, names[0][:20])) if names else "nothing"
        raise missing_columns([_CLASS_COLUMNS, _NAME_COLUMNS], str(path), f"it has {found}")
    else:
        pairs = _without_header(path, plain, classes)
    return class_texts.checked(pairs, classes, plain, str(path))


def _named_columns(candidates: list[list[str]], run: Reading) -> tuple[str | None, str | None]:
    """The names of the label and text columns, from the first candidate header that has both.

    If none has both, the result is what the first candidate has, with None for a missing column. The column
    names of the `run`'s training file count too.
    """
    of_run = [] if numbered(run.wanted(True)) else [options[0] for options in run.wanted(True)]
    found: list[tuple[str | None, str | None]] = []
    for row in candidates:
        names = set(map(column_name, row))

        def first(*options: str, names: set[str] = names) -> str | None:
            return next((one for one in options if names.issuperset(map(column_name, one.split(",")))), None)

        label = first(*LABEL_COLUMNS, *of_run[:1], *_CLASS_COLUMNS)
        text = first(*TEXT_COLUMNS, ",".join(of_run[1:]) or "text", *of_run[1:], *_NAME_COLUMNS)
        found.append((label, text))
    return next((pair for pair in found if all(pair)), found[0] if found else (None, None))


def _labelled(path: Path, reading: Reading) -> list[tuple[Label, str]]:
    pairs = []
    for number, row in enumerate(formats.read(path, reading), 1):
        if len(row.labels) != 1 or not isinstance(row.content, str):
            raise UsageError(f"{path}, row {number}: expected one label and its text")
        pairs.append((row.labels[0], row.content))
    return pairs


def _without_header(path: Path, reading: Reading, classes: Classes) -> list[tuple[Label, str]]:
    """A label and a text on each line, if the first line starts with a class; or else only texts."""
    file = TextFile.open(path, reading)
    if not file.top:
        raise UsageError(f"{path} needs the classes' labels and texts, and it is empty")
    for delimiter in (*DELIMITERS, " "):
        rows = list(split(file.top, delimiter))
        starts = [row.values[0] for row in rows if len(row.values) > 1]
        known = [bool(classes.lookalikes(start)) for start in starts]
        if len(starts) < len(rows):  # Some line lacks this delimiter.
            continue
        if not any(known) and (delimiter == " " or is_prose(file.top[0][1], delimiter)):
            continue  # It is only part of the texts.
        starts_with_label = known[0] or any(map(str.isdecimal, starts[0]))
        has_more_columns = delimiter != " " and rows[0].filled > 2
        if not starts_with_label or has_more_columns:
            found = f"it starts with {file.top[0][1].strip()[:200]!r}"
            raise missing_columns([_CLASS_COLUMNS, _NAME_COLUMNS], f"the header line of {path}", found)
        if delimiter == " ":
            halves = ([*line.split(maxsplit=1), ""] for _, line in file.filled_lines())
            return [(label, text.strip()) for label, text, *_ in halves]
        return _labelled(path, dataclasses.replace(reading, format="csv", label_column="1", text_column="2"))
    return _by_position(path, dataclasses.replace(reading, format="lines"), classes)


def _by_position(path: Path, reading: Reading, classes: Classes) -> list[tuple[Label, str]]:
    """Row n names class n, counting from 0; or from 1, if the classes do and there is a row for each."""
    texts = [row.content or "" for row in formats.read(path, reading, labelled=False)]
    while texts and not texts[-1]:
        texts.pop()
    numbers = (
        classes.labels
        if isinstance(classes.labels, range)
        else [as_label(str(one)) for one in classes.labels]
    )
    whole = [number for number in numbers if isinstance(number, int) and number >= 0]
    if len(whole) < len(classes):
        raise UsageError(
            f"{path} has no column of labels, and its rows can name the classes in order only if those are "
            "numbers; give it the columns label and text"
        )
    counts_from_one = min(whole) > 0 and len(texts) == max(whole)
    start = 1 if counts_from_one else 0
    is_declared = isinstance(classes.labels, range)
    if start + len(texts) <= max(whole) or (is_declared and len(texts) != len(classes)):
        raise UsageError(
            f"{path} names the classes in order, and has {len(texts):,} rows for the classes {min(whole)} to "
            f"{max(whole)}; give a row for each, or a column of labels"
        )
    of_type = str if isinstance(classes.labels[0], str) else int
    return [(of_type(number), text) for number, text in enumerate(texts, start)]
