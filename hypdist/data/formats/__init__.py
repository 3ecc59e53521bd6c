"""One reader for each file format, and what holds for the rows of all."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from hypdist.choices import Format
from hypdist.data import files, labels
from hypdist.data.formats import delimited, fasttext, images, npz, records, sparse
from hypdist.data.formats.guessing import BY_SUFFIX, fitted_to, guess
from hypdist.data.rows import MAX_LABELS, MAX_LINE, Reading, Row, UnparsedRows, kind_of
from hypdist.errors import UsageError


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
    pattern: Path,
    reading: Reading,
    *,
    labelled: bool = True,
    text: bool = False,
    keep: Callable[[int], bool] = lambda _: True,
) -> Iterator[Row]:
    """The rows of a file, or of the files that match a glob, one at a time.

    Without `labelled`, no labels are needed and plain lines will do. `text` says that the rows are
    expected to be texts, so that a line such as "1 2 3" is one. `keep` chooses rows by their number from 0.
    """
    first, total = None, itertools.count()
    for path in paths_of(pattern):
        items, parse = _read_file(path, reading, labelled, text)
        for number, (item, index) in enumerate(zip(items, total, strict=False), 1):
            if not (kept := keep(index)) and first:
                continue
            row = parse(item)
            kind = kind_of(row.content)
            shape = len(row.content) if kind == "dense" else kind, row.classes, row.declared.columns
            first = first or (path, shape)
            if shape != first[1]:
                here = f"{path}, row {number}" if path == first[0] else path
                raise UsageError(f"{here} holds {_named(*shape)}, but {first[0]} holds {_named(*first[1])}")
            if len(row.labels) > MAX_LABELS or (kind == "text" and len(row.content) > MAX_LINE):
                raise UsageError(
                    f"{path}, row {number}: a row may have {MAX_LABELS:,} labels and {MAX_LINE:,} "
                    "characters at most"
                )
            if labelled and not reading.literal:
                labels.refuse_weights(row.labels, f"{path}, row {number}")
            if kept:
                yield row


def _named(kind: str | int, classes: int | None, columns: tuple[str, ...]) -> str:
    content = kind if isinstance(kind, str) else f"{kind} dense features"
    return (
        content + f" ({', '.join(columns):.200})" * bool(columns) + f" for {classes} classes" * bool(classes)
    )


def may_have_columns(pattern: Path, reading: Reading) -> bool:
    """Whether the options that name columns can apply to one of these files. A pipe is not looked at."""

    def chosen(path: Path) -> Format:
        if path.is_dir() or images.is_image(path) or images.is_array_record(path):
            return "lines"
        named = reading.format or BY_SUFFIX.get(files.suffix(path))
        if named or not path.is_file():
            return named or "csv"
        return guess(path, delimited.peek(path)[0], reading, True, False)

    return any(
        chosen(path) not in ("xc", "libsvm", "fasttext", "arrayrecord", "lines") for path in paths_of(pattern)
    )


def _read_file(path: Path, reading: Reading, labelled: bool, text: bool) -> UnparsedRows:
    chosen = reading.format or BY_SUFFIX.get(files.suffix(path))
    if path.is_dir():
        return images.read_folder(path, labelled)
    if chosen == "arrayrecord" or images.is_array_record(path):
        return images.read_array_record(path)
    if not chosen and images.is_image(path):
        return images.read_image(path)
    top, lines = ([], iter(())) if chosen in ("parquet", "npz") else delimited.peek(path, reading.literal)
    if (column := images.column_of(top, reading)) or reading.images:
        reading = dataclasses.replace(reading, text_column=column)
        return images.of_table(path, _read_rows(path, chosen, top, lines, reading, labelled, True))
    return _read_rows(path, chosen, top, lines, reading, labelled, text)


def _read_rows(
    path: Path,
    chosen: Format | None,
    top: list[files.Line],
    lines: Iterator[files.Line],
    reading: Reading,
    labelled: bool,
    text: bool,
) -> UnparsedRows:
    if not labelled:
        reading = fitted_to(path, top, reading)
    chosen = chosen or guess(path, top, reading, labelled, text)
    if reading.id_column and chosen not in ("csv", "tsv", "jsonl", "parquet"):
        raise UsageError(
            f"{path} is read as {chosen}, which has no columns, so it has no {reading.id_column!r}"
        )
    if chosen == "xc":
        return sparse.read_xc(path, lines)
    if chosen == "libsvm":
        return sparse.read_libsvm(path, lines)
    if chosen in ("fasttext", "lines"):
        return fasttext.read(path, lines, reading, labelled)
    if chosen == "parquet":
        rows = records.read_parquet(path, reading, labelled)
    elif chosen == "npz":
        rows = npz.read(path, reading, labelled)
    elif chosen == "jsonl":
        rows = records.read_jsonl(path, lines, reading, labelled)
    else:
        rows = delimited.read(path, top, lines, reading, labelled)
    return _with_lists_understood(path, rows) if labelled and not reading.literal else rows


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
