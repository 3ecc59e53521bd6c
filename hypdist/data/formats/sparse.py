"""LIBSVM's lines of `labels id:value …`, and the Extreme Classification Repository's, which have a header."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.labels import refuse_weights
from hypdist.data.rows import MAX_FEATURES, MAX_ID, Declared, Label, Row, Sparse, UnparsedRows, as_label
from hypdist.errors import UsageError

HEADER = re.compile(r"\s*([0-9]{1,30})\s+([0-9]{1,30})\s+([0-9]{1,30})\s*")
# A line such as `3,7 qid:1 12:0.5 # note`: optional labels, then id:value pairs, then an optional comment.
LOOKS_SPARSE = re.compile(
    r"\s*+(?:(?:[^\s:,]|::)++(?:, ?(?:[^\s:,]|::)++)*+\s++)?(?:(?:qid|[0-9]++):[-+.,\w]++\s++)++(?:#.*\s)?"
)

_PAIR = re.compile(r"[0-9]+:[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_PAIRS = re.compile(rf"(?>{_PAIR.pattern}(?:\s+|\Z))*+")


def read_libsvm(path: Path, lines: Iterator[Line], labelled: bool) -> UnparsedRows:
    def parse(line: Line) -> Row:
        if not (bare := line[1].partition("#")[0].strip()):
            return Row([], None)
        return Row(*_parse(bare, MAX_ID, f"{path}, line {line[0]}"), None, Declared(numbered=True))

    def is_row(line: Line) -> bool:
        text = line[1].strip()
        return not text.startswith("#") and bool(text or not labelled)

    return UnparsedRows(filter(is_row, lines), parse)


def read_xc(path: Path, lines: Iterator[Line]) -> UnparsedRows:
    lines = (line for line in lines if not line[1].startswith("#"))
    start, first = next((line for line in lines if line[1].strip()), (1, ""))
    header = HEADER.fullmatch(first)
    if not header or not 0 < int(header[3]) <= MAX_ID or int(header[2]) > MAX_ID:
        raise UsageError(
            f"{path}, line {start}: expected the counts of rows, features and labels, the last two up to "
            f"{MAX_ID:,}, not {first.strip()[:60]!r}"
        )
    rows, features, classes = map(int, header.groups())

    @functools.cache
    def blanks_are_rows() -> bool:
        """Whether blank lines are rows with no label and no feature, rather than mere spacing.

        They are if the file has fewer other rows than its header counts. A pipe's never are.
        """
        filled = (line.strip() and not line.startswith("#") for _, line in files.lines(path))
        return path.is_file() and sum(map(bool, filled)) - 1 < rows

    def counted() -> Iterator[Line]:
        count = 0
        for number, line in lines:
            if not line.strip() and (count == rows or not blanks_are_rows()):
                continue
            if (count := count + 1) > rows:
                raise UsageError(
                    f"{path}, line {number}: expected the file to end, as its header counts {rows} rows"
                )
            yield number, line
        if count < rows:
            raise UsageError(
                f"{path}, line {start}: expected {rows} rows, as this header says, and found {count}"
            )

    def parse(line: Line) -> Row:
        labels, content = _parse(line[1].strip(), features, where := f"{path}, line {line[0]}")
        for label in labels:
            if isinstance(label, str) or not 0 <= label < classes:
                raise UsageError(
                    f"{where}: expected labels from 0 to {classes - 1}, as the header counts {classes}, "
                    f"not {label!s:.60}"
                )
        return Row(labels, content, classes, Declared(features, numbered=True))

    return UnparsedRows(counted(), parse)


def _parse(line: str, features: int, where: str) -> tuple[list[Label], Sparse]:
    """The labels and features of a line such as `3,7 qid:1 12:0.5 40:1`. Its ids must be below `features`."""
    words = line.split(maxsplit=1)  # The next word, and the rest of the line.
    refuse_weights(words[:1], where)
    names = ""
    # The labels are the first word, if it is no feature. They go on past a space that follows a comma.
    while words and ":" not in words[0] and (not names or names.endswith(",")):
        names, words = names + words[0], "".join(words[1:]).split(maxsplit=1)
    pairs = " ".join(words[1:] if words and words[0].startswith("qid:") else words)
    if pairs.count(":") > MAX_FEATURES:
        raise UsageError(f"{where}: a row may have {MAX_FEATURES:,} features at most")
    if not _PAIRS.fullmatch(pairs):
        bad = next(word for word in pairs.split() if not _PAIR.fullmatch(word))
        raise UsageError(f"{where}: expected a feature such as 12:0.5, not {bad[:60]!r}")
    ids, values = np.array(pairs.replace(":", " ").split(), np.float64).reshape(-1, 2).T
    if len(ids) and ids.max() >= features:
        raise UsageError(f"{where}: expected feature ids below {features:,}, not {ids.max():.0f}")
    if len(ids) and np.abs(values).max() > 3e38:
        raise UsageError(f"{where}: expected values that fit float32, not {np.abs(values).max()}")
    labels = [as_label(name) for name in names.split(",") if name]
    return labels, Sparse(ids.astype(np.int32), values.astype(np.float32))
