"""A file's format, from --format, its name, or how its first lines start."""

from __future__ import annotations

import re
from pathlib import Path

from hypdist.choices import Format
from hypdist.data import files
from hypdist.data.columns import column_name, is_column_name, numbered
from hypdist.data.files import TextFile
from hypdist.data.formats import fasttext, headers, sparse
from hypdist.data.formats.cells import DELIMITERS, is_prose, split
from hypdist.data.rows import Reading
from hypdist.errors import UsageError

_BY_SUFFIX: dict[str, Format] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "npz",
    ".npy": "npz",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
}


def named_format(path: Path, reading: Reading) -> Format | None:
    """The one that is known without opening the file."""
    return reading.format or _BY_SUFFIX.get(files.suffix(path))


def format_of(file: TextFile, reading: Reading, labelled: bool) -> Format:
    if named := named_format(file.path, reading):
        return named
    lines, suffix = [line for _, line in file.top], files.suffix(file.path)
    first = next((line for line in lines if not line.startswith("#")), "")
    if suffix == ".arff" or any(re.match(r"@relation\s+\S+\s*$", line, re.I) for line in lines):
        raise UsageError(
            f"{file.path} is in Weka's ARFF format, which hypdist does not read; save it as LIBSVM"
        )
    if re.match(r'\s*(\[\s*)?\{\s*"', first):
        return "jsonl"
    if fasttext.LABEL.search(first):
        return "fasttext"
    if suffix in (".csv", ".tsv") or (labelled and headers.find(file.top[:1], reading.wanted(True))):
        return "csv"
    if any(fasttext.LABEL.search(line) for line in lines):
        return "fasttext"
    if reading.takes not in ("text", "image"):  # To a text model, "1 2 3" is a text and not a header.
        if sparse.HEADER.fullmatch(first):
            return "xc"
        return "libsvm" if any(map(sparse.LOOKS_SPARSE.fullmatch, lines)) else "csv"
    names_a_column = reading.id_column or (reading.content_column and not reading.inherited)
    return "csv" if labelled or names_a_column or _is_a_table(file, reading) else "lines"


def _is_a_table(file: TextFile, reading: Reading) -> bool:
    """For input to `predict` that may also be one text a line. It raises where the two cannot be told apart.

    A table that lacks the model's columns counts too, so that reading it refuses it.
    """
    top, wanted = file.top, reading.wanted(False)
    if not top:
        return False
    doubt = (
        f"{file.path}, line {top[0][0]}: this may be a header or a text; pass --format csv or --format lines"
    )
    own_names = [column_name(options[0]) for options in reading.wanted(True)]
    if column_name(top[0][1].strip()) in own_names and not numbered(wanted):
        raise UsageError(doubt)
    header = None if numbered(wanted) else headers.find(top, wanted)
    if header and header.width > 1:
        has_labels_too = headers.find(top, reading.wanted(True)) is not None
        if header.is_prose and header.fits_a_row and not has_labels_too:
            raise UsageError(doubt)
        is_alone = len(top) == 1 and not header.is_prose
        if header.fits_a_row or is_alone or (has_labels_too and not header.is_prose):
            return True
    for delimiter in DELIMITERS:
        rows = list(split(top, delimiter))
        if len(rows[0].values) < 2:
            continue
        if all(map(is_column_name, filter(None, rows[0].values))) and rows[0].filled and len(rows) > 1:
            return True
        # One line with a comma is more likely a query, such as 1,000 units.
        enough = len(rows) > 1 or delimiter == "\t" or numbered(wanted)
        same_width = len({len(row.values) for row in rows}) == 1
        if enough and same_width and not any(is_prose(line, delimiter) for _, line in top):
            return True
    return False
