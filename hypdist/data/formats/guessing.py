"""A file's format, from its name and its first lines."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from hypdist.choices import Format
from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.formats import delimited, fasttext, sparse
from hypdist.data.rows import Reading, numbered
from hypdist.errors import UsageError
from hypdist.terminal import warn

BY_SUFFIX: dict[str, Format] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "npz",
    ".npy": "npz",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
}


def guess(path: Path, top: list[Line], reading: Reading, labelled: bool, text: bool) -> Format:
    """With `text` and without `labelled` any lines are texts, so other readings need more evidence."""
    lines = [line for _, line in top]
    first = next((line for line in lines if not line.startswith("#")), "")
    if files.suffix(path) == ".arff" or any(re.match(r"@relation\s+\S+\s*$", line, re.I) for line in lines):
        raise UsageError(f"{path} is in Weka's ARFF format, which hypdist does not read; save it as LIBSVM")
    plain = text and not labelled and not _is_named_a_table(path)
    if not first.lstrip().startswith("{") and _has_header(path, top, reading, labelled, plain):
        return "csv"
    if re.match(r'\s*(\[\s*)?\{\s*"', first) or files.suffix(path) == ".json":
        return "jsonl"
    if any(fasttext.LABEL.search(line) for line in lines):
        return "fasttext"
    if not text and sparse.HEADER.fullmatch(first):
        return "xc"
    if not text and any(sparse.LOOKS_SPARSE.fullmatch(line) for line in lines):
        return "libsvm"
    if labelled or not text or numbered(reading.wanted(False)):
        return "csv"
    # These may be tables whose text column has another name, or no name. Reading them says so.
    tabs = lines and (all if plain else any)("\t" in line for line in lines)
    labels = delimited.header_of(top[:1], [["label"]])
    if tabs or (labels and not delimited.is_prose(lines[0], labels[1])):
        return "csv"
    if not plain and lines and all("," in line and not delimited.is_prose(line, ",") for line in lines):
        warn(f"{path} has no header, so each whole line is a text; --text-column takes a column's number")
    return "lines"


def _is_named_a_table(path: Path) -> bool:
    return files.suffix(path) in (".csv", ".tsv")


def _has_header(path: Path, top: list[Line], reading: Reading, labelled: bool, plain: bool) -> bool:
    full = delimited.header_of(top, reading.wanted(True))
    found = full or delimited.header_of(top, reading.wanted(labelled))
    if not found or not plain:
        return bool(found)
    start, delimiter = found
    header, *rows = (line for number, line in top if number >= start)
    names = delimited.split(header, delimiter)
    # Among plain lines, "title" or "content" alone is just a text.
    if not (full or reading.text_column or delimited.has_header([top[0][1]], [["text"]])):
        return False
    if len(names) == 1 and any(one in header for one in delimited.DELIMITERS):
        return False
    fitting = [len(delimited.split(row, delimiter)) >= len(names) for row in rows]
    if delimited.is_prose(header, delimiter):
        if not (rows and all(fitting)):
            return False
        if not full:
            raise UsageError(
                f"{path}, line {start}: this may be a header or a text; pass --format csv or --format lines"
            )
    if len(names) == 1:
        if start != top[0][0]:
            return False
        warn(f"{path}, line {start}: this is taken for a header; if it is a text, pass --format lines")
    return bool(full) or not rows or any(fitting)


def fitted_to(path: Path, top: list[Line], reading: Reading) -> Reading:
    """Without the run's column numbers, unless this file too is a table that has them and no header."""
    wanted, bare = reading.wanted(False), dataclasses.replace(reading, label_column=None, text_column=None)
    if not (reading.inherited and numbered(wanted)):
        return reading
    lines, needed = (
        [line for _, line in delimited.whole_rows(top)],
        max(int(options[0]) for options in wanted),
    )
    if (
        not lines
        or reading.format not in (None, "csv", "tsv")
        or lines[0].lstrip().startswith(("{", "__label__"))
    ):
        return bare
    if delimited.has_header(lines[:1], bare.wanted(False)):
        return bare
    named = reading.format or _is_named_a_table(path)
    for delimiter in delimited.DELIMITERS:
        fits = [len(delimited.split(line, delimiter)) >= max(needed, 2) for line in lines]
        if (named and fits[0]) or (
            all(fits) and not any(delimited.is_prose(line, delimiter) for line in lines)
        ):
            return reading
    return reading if named and needed == 1 else bare
