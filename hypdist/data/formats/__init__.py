"""One reader for each file format, and the choice among them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from hypdist.choices import Format
from hypdist.data import files
from hypdist.data.formats import delimited, fasttext, npz, records, sparse
from hypdist.data.rows import MAX_LABELS, MAX_LINE, Reading, Row, kind_of, numbered
from hypdist.errors import UsageError

_BY_SUFFIX: dict[str, Format] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "npz",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
}


def read(pattern: Path, reading: Reading, *, labelled: bool = True, text: bool = False) -> Iterator[Row]:
    """The rows of a file, or of the files that match a glob, one at a time.

    Without `labelled`, no labels are needed and plain lines will do. `text` says that the rows are
    expected to be texts, so that a line such as "1 2 3" is one.
    """
    first = None
    for path in files.expand(pattern):
        for number, row in enumerate(_read_file(path, reading, labelled, text), 1):
            kind = kind_of(row.content)
            shape = f"{len(row.content)} dense features" if kind == "dense" else kind, row.classes
            first = first or (path, shape)
            if shape != first[1]:
                found, expected = (f"{a}{f' for {b} classes' if b else ''}" for a, b in (shape, first[1]))
                raise UsageError(f"{path} holds {found}, but {first[0]} holds {expected}")
            if len(row.labels) > MAX_LABELS or (kind == "text" and len(row.content) > MAX_LINE):
                raise UsageError(
                    f"{path}, row {number}: a row may have {MAX_LABELS:,} labels and {MAX_LINE:,} "
                    "characters at most"
                )
            yield row


def may_have_columns(pattern: Path, reading: Reading) -> bool:
    """Whether the options that name columns can apply to one of these files. A pipe is not looked at."""

    def chosen(path: Path) -> Format:
        named = reading.format or _BY_SUFFIX.get(files.suffix(path))
        if named or not path.is_file():
            return named or "csv"
        return _guess(path, [line for _, line in delimited.peek(path)[0]], reading, True, False)

    return any(chosen(path) not in ("xc", "libsvm", "fasttext", "lines") for path in files.expand(pattern))


def _read_file(path: Path, reading: Reading, labelled: bool, text: bool) -> Iterator[Row]:
    chosen = reading.format or _BY_SUFFIX.get(files.suffix(path))
    if chosen == "parquet":
        return records.read_parquet(path, reading, labelled)
    if chosen == "npz":
        return npz.read(path, reading, labelled)
    top, lines = delimited.peek(path)
    chosen = chosen or _guess(path, [line for _, line in top], reading, labelled, text)
    if chosen == "jsonl":
        return records.read_jsonl(path, lines, reading, labelled)
    if chosen == "xc":
        return sparse.read_xc(path, lines)
    if chosen == "libsvm":
        return sparse.read_libsvm(path, lines)
    if chosen in ("fasttext", "lines"):
        return fasttext.read(path, lines)
    return delimited.read(path, top, lines, reading, labelled)


def _guess(path: Path, top: list[str], reading: Reading, labelled: bool, text: bool) -> Format:
    first = next((line for line in top if not line.startswith("#")), "")
    if not first.lstrip().startswith("{") and delimited.has_header(top, reading.wanted(labelled)):
        # Among plain lines, "title" or "content" alone is just a text.
        named = reading.text_column or files.suffix(path) in (".csv", ".tsv")
        if (
            named
            or delimited.has_header(top, reading.wanted(True))
            or delimited.has_header(top[:1], [["text"]])
        ):
            return "csv"
    if re.match(r'\s*(\[\s*)?\{\s*"', first) or files.suffix(path) == ".json":
        return "jsonl"
    if any(fasttext.LABEL.search(line) for line in top):
        return "fasttext"
    if not text and sparse.HEADER.fullmatch(first):
        return "xc"
    if not text and any(sparse.LOOKS_SPARSE.fullmatch(line) for line in top):
        return "libsvm"
    tabular = (
        "\t" in "".join(top) or delimited.has_header(top[:1], [["label"]]) or numbered(reading.wanted(False))
    )
    return "csv" if labelled or tabular or not text else "lines"
