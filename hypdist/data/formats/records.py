"""JSON Lines and Parquet, whose values have types: a label is a string, an integer, or a list of them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hypdist.choices import Json
from hypdist.data import files
from hypdist.data.files import Line
from hypdist.data.labels import checked_label, in_cell, typed_labels
from hypdist.data.rows import (
    TEXT_COLUMNS,
    Declared,
    Reading,
    Row,
    UnparsedRows,
    column_name,
    find_columns,
    missing_columns,
)
from hypdist.errors import UsageError

_VECTOR_COLUMNS = ("features", "embedding", "embeddings", "vector", "x")
_ROW_NUMBER = re.compile(r"u?id|idx|index|__index_level_\d+__|unnamed: 0|.*_id")


class _Fields(NamedTuple):
    label: str | None
    content: list[str]
    numbers: bool = False
    """Whether each of `content` is one feature."""
    id: str | None = None


def read_jsonl(path: Path, lines: Iterator[Line], reading: Reading, labelled: bool) -> UnparsedRows:
    keys, fields = None, _Fields(None, [])

    def parse(line: Line) -> Row:
        nonlocal keys, fields
        where = f"{path}, line {line[0]}"
        if not line[1].strip():
            return Row([], "")
        try:
            record = json.loads(line[1])
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(f"{where}: expected one whole JSON object a line ({cause})") from None
        if not isinstance(record, dict):
            raise UsageError(f"{where}: expected one JSON object a line, not a {type(record).__name__}")
        if list(record) != keys:
            keys, fields = list(record), _fields(dict.fromkeys(record, "any"), reading, labelled, where)
        return _row(record, fields, reading, where)

    return UnparsedRows(files.without_blanks(path, lines, str.strip, reading, labelled), parse)


def read_parquet(path: Path, reading: Reading, labelled: bool) -> UnparsedRows:
    import pyarrow.parquet  # Slow to import, and few runs need it.

    fields = _Fields(None, [])

    def kind(type: pyarrow.DataType) -> str:
        if pyarrow.types.is_floating(getattr(type, "value_type", pyarrow.null())):
            return "vector"
        whole = pyarrow.types.is_integer(type) or pyarrow.types.is_boolean(type)
        return "float" if pyarrow.types.is_floating(type) else "whole" if whole else "any"

    def records() -> Iterator[dict[str, Json]]:
        nonlocal fields
        with files.opened(path) as file:
            try:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                find_columns(reading.wanted(labelled), table.schema_arrow.names, str(path))  # For repeats.
                kinds = {field.name: kind(field.type) for field in table.schema_arrow}
                fields = _fields(kinds, reading, labelled, str(path))
                if labelled and fields.label is None:
                    raise _missing(kinds, reading, labelled, str(path))
                for part in table.iter_batches(
                    1024, columns=[*dict.fromkeys(filter(None, [fields.label, fields.id, *fields.content]))]
                ):
                    yield from part.to_pylist()
            except pyarrow.ArrowException as error:
                raise UsageError(f"cannot read {path} as Parquet: {error}") from None

    return UnparsedRows(
        enumerate(records(), 1), lambda item: _row(item[1], fields, reading, f"{path}, row {item[0]}")
    )


def _missing(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> UsageError:
    found = ", ".join(map(repr, list(kinds)[:20])) or "nothing"
    return missing_columns(reading.wanted(labelled), where, f"it has {found}")


def _fields(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> _Fields:
    fields = _label_and_content(kinds, reading, labelled, where)
    if not reading.id_column:
        return fields
    if (at := find_columns([[reading.id_column]], list(kinds), where)[0]) is None:
        raise UsageError(f"{where} lacks the column {reading.id_column!r}")
    return fields._replace(id=list(kinds)[at])


def _label_and_content(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> _Fields:
    """The text; failing that a vector; failing that every column of numbers, if there is no other."""
    keys = list(kinds)
    found = [None if at is None else keys[at] for at in find_columns(reading.wanted(True), keys, where)]
    label, named = found[0] if labelled else None, [name for name in found[1:] if name is not None]
    if reading.feature_columns:
        if absent := [name for name in reading.feature_columns if name not in kinds]:
            raise UsageError(f"{where} lacks the column {absent[0]!r}, which is one of this model's features")
        return _Fields(label, [*reading.feature_columns], True)
    if len(named) == len(found) - 1:
        numbers = {kinds[name] for name in named}
        return _Fields(label, named, "float" in numbers <= {"float", "whole"} and not reading.literal)
    if not reading.text_column:
        others = [key for key in keys if key != found[0] and not _ROW_NUMBER.fullmatch(column_name(key))]
        vectors = [key for key in others if kinds[key] == "vector"]
        vectors = vectors or [
            key for key in others if column_name(key) in _VECTOR_COLUMNS and kinds[key] == "any"
        ]
        if len(vectors) == 1:
            return _Fields(label, vectors)
        if others and all(kinds[key] in ("float", "whole") for key in others):
            return _Fields(label, others, True)
    raise _missing(kinds, reading, labelled, where)


def _row(record: dict[str, Json], fields: _Fields, reading: Reading, where: str) -> Row:
    row = _without_id(record, fields, reading, where)
    return row._replace(id=record[fields.id]) if fields.id else row


def _without_id(record: dict[str, Json], fields: _Fields, reading: Reading, where: str) -> Row:
    value = None if fields.label is None else record[fields.label]
    if isinstance(value, str):
        checked_label(value, where)
        labels = in_cell(value, column_name(fields.label or ""), reading, where)
    else:
        labels = [label for label in typed_labels(value, where) if label != ""]
    values = [record[name] for name in fields.content]
    if fields.numbers:
        return Row(labels, _vector(values, fields, where), None, Declared(columns=tuple(fields.content)))
    first = values[0]
    if len(values) == 1 and isinstance(first, list) and first and not isinstance(first[0], str):
        if column_name(fields.content[0]) in TEXT_COLUMNS and all(type(one) is int for one in first):
            raise UsageError(f"{where}: {fields.content[0]} seems to hold token ids; give the text itself")
        return Row(labels, _vector(first, fields, where))
    texts = [
        word for one in values for word in (one if isinstance(one, list) else ["" if one is None else one])
    ]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise UsageError(f"{where}: expected a text in {' and '.join(fields.content)}, not {values!r:.60}")
    return Row(labels, " ".join(map(str, texts)))


def _vector(values: list[Json], fields: _Fields, where: str) -> np.ndarray:
    for position, value in enumerate(values):
        if not isinstance(value, int | float) or not abs(value) < 3e38:
            name = fields.content[position if fields.numbers else 0]
            raise UsageError(f"{where}: expected a finite number in {name}, not {value!r:.60}")
    return np.array(values, np.float32)
