"""One reader for each file format, and what holds for the rows of all."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from hypdist.choices import Format
from hypdist.data import files, labels
from hypdist.data.columns import numbered
from hypdist.data.files import TextFile
from hypdist.data.formats import cells, delimited, detection, fasttext, images, npz, records, sparse
from hypdist.data.rows import MAX_LABELS, MAX_LINE, Reading, Row, UnparsedRows, kind_of
from hypdist.errors import UsageError

_WITH_COLUMNS = ("csv", "tsv", "jsonl", "parquet")


def paths_of(pattern: Path) -> list[Path]:
    """The files with rows. A glob may also match the labels that stand beside them."""
    paths = files.expand(pattern)
    return [path for path in paths if not path.name.endswith(npz.LABEL_FILES)] or paths


def sources_of(pattern: Path) -> list[Path]:
    """Every file that `read` may take rows from, and every folder that it may list."""

    def of_one(path: Path) -> list[Path]:
        if path.is_dir():
            return [folder for folder, _ in images.walk(path)]
        return [found for found in (path, npz.label_file(path)) if found]

    return [found for path in paths_of(pattern) for found in of_one(path)]


def read(
    pattern: Path, reading: Reading, *, labelled: bool = True, keep: Callable[[int], bool] = lambda _: True
) -> Iterator[Row]:
    """The rows of a file, or of the files that match a glob, one at a time.

    Without `labelled`, no labels are needed, and a blank row comes too, with the content None. `keep`
    chooses rows by their number from 0. The first file settles the columns for the rest.
    """
    first = None  # The path and the shape of the first row with content, which every later row must match.
    total = itertools.count()  # Numbers the rows across all the files.
    for path in paths_of(pattern):
        items, parse = _read_file(path, reading, labelled)
        for number, (item, index) in enumerate(zip(items, total, strict=False), 1):
            kept = keep(index)
            if not kept and number > 1:  # A file's first row is always parsed, for its columns and its shape.
                continue
            row = parse(item)
            if number == 1 and not reading.vetted:
                reading = reading.settled(row.declared)
            row = (
                _with_checked_labels(row, reading, f"{path}, row {number}")
                if labelled
                else _or_blank(row, reading)
            )
            if row.content is not None:
                kind = kind_of(row.content)
                kind_or_width = len(row.content) if kind == "dense" else kind
                shape = (kind_or_width, row.classes, row.declared.columns)  # The same for all rows.
                first = first or (path, shape)
                if shape != first[1]:
                    here = f"{path}, row {number}" if path == first[0] else path
                    raise UsageError(
                        f"{here} holds {_described(*shape)}, but {first[0]} holds {_described(*first[1])}"
                    )
                if kind == "text" and len(row.content) > MAX_LINE:
                    raise UsageError(f"{path}, row {number}: a text may have {MAX_LINE:,} characters at most")
            if kept:
                yield row


def _with_checked_labels(row: Row, reading: Reading, where: str) -> Row:
    if len(row.labels) > MAX_LABELS:
        raise UsageError(f"{where}: a row may have {MAX_LABELS:,} labels at most")
    if not reading.exact_labels:
        labels.refuse_weights(row.labels, where)
    if reading.vetted or (normal := labels.normalised(row.labels)) == row.labels:
        return row
    return row._replace(labels=normal)


def _or_blank(row: Row, reading: Reading) -> Row:
    if row.content is None or (isinstance(row.content, str) and not row.content.strip()):
        return row._replace(content="" if reading.keep_blank and reading.takes == "text" else None)
    return row


def _described(kind: str | int, classes: int | None, columns: tuple[str, ...]) -> str:
    """A row's shape for an error message, such as "2 dense features (age, height) for 5 classes"."""
    phrase = kind if isinstance(kind, str) else f"{kind} dense features"
    if columns:
        phrase += f" ({', '.join(columns):.200})"
    if classes:
        phrase += f" for {classes} classes"
    return phrase


def format_of(path: Path, reading: Reading, labelled: bool = True) -> Format:
    """A file's format, for callers that need to know whether it has columns.

    Images have none, so a folder, an image or an ArrayRecord file gives "lines". Looking at a pipe would
    consume it, so it gives "csv" unless --format or its name says otherwise.
    """
    if path.is_dir() or images.is_image(path) or images.is_array_record(path):
        return "lines"
    named = detection.named_format(path, reading)
    if named or not path.is_file():
        return named or "csv"
    return detection.format_of(TextFile.open(path, reading), reading, labelled)


def may_have_columns(pattern: Path, reading: Reading) -> bool:
    """Whether the options that name columns can apply to one of these files."""
    return any(format_of(path, reading) in (*_WITH_COLUMNS, "npz") for path in paths_of(pattern))


def column_names(path: Path, reading: Reading) -> list[list[str]]:
    """The keys of a JSON Lines or Parquet file; or each of the rows that may be a table's header."""
    chosen = format_of(path, reading)
    if chosen not in _WITH_COLUMNS:
        return []
    if chosen == "parquet":
        return [records.parquet_columns(path)]
    top = TextFile.open(path, reading).top
    if chosen == "jsonl":
        return [list(records.parsed(line, f"{path}, line {number}")) for number, line in top[:1]]
    rows = (row for delimiter in cells.DELIMITERS for row in cells.split(top, delimiter))
    return [row.values for row in sorted(rows, key=lambda row: (row.line, -len(row.values)))]


def _read_file(path: Path, reading: Reading, labelled: bool) -> UnparsedRows:
    chosen = detection.named_format(path, reading)
    if path.is_dir():
        return images.read_folder(path, reading, labelled)
    if chosen == "arrayrecord" or images.is_array_record(path):
        return images.read_array_record(path)
    if not chosen and images.is_image(path):
        return images.read_image(path)
    file = TextFile(path, [], iter(())) if chosen in ("parquet", "npz") else TextFile.open(path, reading)
    chosen = detection.format_of(file, reading, labelled)
    if reading.id_column and chosen not in _WITH_COLUMNS:
        raise UsageError(
            f"{path} is read as {chosen}, which has no columns, so it has no {reading.id_column!r}"
        )
    # Column numbers that come from the training file mean nothing outside CSV and TSV.
    if reading.inherited and chosen not in ("csv", "tsv") and numbered(reading.wanted(False)):
        reading = dataclasses.replace(reading, label_column=None, text_column=None, image_column=None)
    if chosen in _WITH_COLUMNS:
        file = file.without_blank_end()
    rows = _READERS[chosen](file, reading, labelled)
    if chosen in (*_WITH_COLUMNS, "npz") and labelled and not reading.exact_labels:
        rows = _with_lists_understood(path, rows)
    return images.with_paths_located(path, rows, reading, labelled)


_READERS: dict[Format, Callable[[TextFile, Reading, bool], UnparsedRows]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "jsonl": records.read_jsonl,
    "parquet": lambda file, *options: records.read_parquet(file.path, *options),
    "npz": lambda file, *options: npz.read(file.path, *options),
    "fasttext": fasttext.read,
    "lines": fasttext.read_plain,
    "xc": lambda file, *_: sparse.read_xc(file.path, file.lines),
    "libsvm": lambda file, _, labelled: sparse.read_libsvm(file.path, file.lines, labelled),
}


def _with_lists_understood(path: Path, rows: UnparsedRows) -> UnparsedRows:
    """A list of labels may be a row of a matrix of 0 and 1, or be filled up with −1."""
    ahead, items = itertools.tee(rows.items)
    sample = map(rows.parse, itertools.islice(ahead, labels.SAMPLE))
    width = labels.matrix_width((row.labels for row in sample if row.labels and not row.classes), str(path))

    def parse(item: object) -> Row:
        row = rows.parse(item)
        if width:
            return row._replace(labels=labels.marked(row.labels, width, str(path)), classes=width)
        return row if len(row.labels) < 2 else row._replace(labels=labels.without_padding(row.labels))

    return UnparsedRows(items, parse)
