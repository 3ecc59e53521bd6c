"""JSON Lines and Parquet, whose values have types: a label is a string, an integer, or a list of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hypdist.choices import Json
from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.rows import Label, Reading, Row, column_name, find_columns, missing_columns
from hypdist.errors import UsageError


def read_jsonl(path: Path, lines: Iterator[Line], reading: Reading, labelled: bool) -> Iterator[Row]:
    keys, names = None, []
    for number, line in lines:
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"{where}: expected one whole JSON object a line ({cause})") from None
        if not isinstance(record, dict):
            raise UsageError(f"{where}: expected one JSON object a line, not a {type(record).__name__}")
        if list(record) != keys:
            keys = list(record)
            names = _names(keys, reading, labelled, where, label_optional=True)
        yield _row(record, names, reading, labelled, where)


def read_parquet(path: Path, reading: Reading, labelled: bool) -> Iterator[Row]:
    import pyarrow.parquet  # Slow to import, and few runs need it.

    with files.opened(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = _names(table.schema_arrow.names, reading, labelled, str(path), label_optional=False)
            records = (row for part in table.iter_batches(4096, columns=names) for row in part.to_pylist())
            for number, record in enumerate(records, 1):
                yield _row(record, names, reading, labelled, f"{path}, row {number}")
        except pyarrow.ArrowException as error:
            raise UsageError(f"cannot read {path} as Parquet: {error}") from None


def _names(keys: list[str], reading: Reading, labelled: bool, where: str, label_optional: bool) -> list[Any]:
    wanted = reading.wanted(labelled)
    found = find_columns(wanted, keys, where)
    if None in found[labelled and label_optional :]:
        raise missing_columns(wanted, where, f"it has {', '.join(map(repr, keys[:20])) or 'nothing'}")
    return [None if position is None else keys[position] for position in found]


def _row(record: dict[str, Json], names: list[Any], reading: Reading, labelled: bool, where: str) -> Row:
    texts = ["" if record[name] is None else record[name] for name in names[labelled:]]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise UsageError(f"{where}: expected a text in {' and '.join(names[labelled:])}, not {texts!r:.60}")
    value = record.get(names[0]) if labelled else None
    if isinstance(value, str):
        checked_label(value, where)
        labels = reading.labels_in(value, column_name(names[0]), where)
    else:
        values = value if isinstance(value, list) else [value]
        labels = [checked_label(one, where) for one in values if one not in (None, "") and one == one]
    return Row(labels, " ".join(map(str, texts)))


def checked_label(value: object, where: str) -> Label:
    """Data frames turn an integer column with gaps into floats, so a whole float is its integer."""
    if isinstance(value, str) and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)):
        return value
    if type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) <= 2**53):
        return int(value)
    raise UsageError(f"{where}: a label must be a string or an integer, not {value!r:.60}")
