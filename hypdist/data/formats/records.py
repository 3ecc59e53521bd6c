"""JSON Lines and Parquet, whose values have types: a label is a string, an integer, or a list of them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hypdist.choices import Json
from hypdist.data import files
from hypdist.data.columns import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    column_name,
    find_columns,
    missing_columns,
)
from hypdist.data.files import Line, TextFile
from hypdist.data.labels import checked_label, in_cell, typed_labels
from hypdist.data.rows import Declared, Reading, Row, UnparsedRows
from hypdist.errors import UsageError

_VECTOR_COLUMNS = ("features", "embedding", "embeddings", "vector", "x")
_ROW_NUMBER = re.compile(r"u?id|idx|index|__index_level_\d+__|unnamed: 0|.*_id")


class _Fields(NamedTuple):
    """The keys of a record that are read."""

    label: str | None
    content: list[str]
    numbers: bool = False
    """Whether each of `content` is one feature."""
    ids: Sequence[str] = ()
    declared: Declared = Declared()


def parsed(line: str, where: str) -> dict[str, Json]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise UsageError(f"{where}: expected one whole JSON object a line ({cause})") from None
    if not isinstance(record, dict):
        raise UsageError(f"{where}: expected one JSON object a line, not a {type(record).__name__}")
    return record


def read_jsonl(file: TextFile, reading: Reading, labelled: bool) -> UnparsedRows:
    keys, fields = None, _Fields(None, [])

    def parse(line: Line) -> Row:
        nonlocal keys, fields, reading
        where = f"{file.path}, line {line[0]}"
        if not line[1].strip():
            return Row([], None)
        record = parsed(line[1], where)
        if list(record) != keys:
            keys, fields = list(record), _fields(dict.fromkeys(record, "any"), reading, labelled, where)
            if not reading.vetted:  # A later line must not take its text from another key.
                reading = reading.settled(fields.declared)
        return _row(record, fields, reading, where)

    return UnparsedRows(file.filled_lines() if labelled else file.lines, parse)


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # Slow to import, and few runs need it.

    with files.opened(path) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except pyarrow.ArrowException as error:
            raise UsageError(f"cannot read {path} as Parquet: {error}") from None


def parquet_columns(path: Path) -> list[str]:
    with _parquet(path) as table:
        return table.schema_arrow.names


def read_parquet(path: Path, reading: Reading, labelled: bool) -> UnparsedRows:
    import pyarrow

    fields = _Fields(None, [])

    def kind(type: pyarrow.DataType) -> str:
        if pyarrow.types.is_floating(getattr(type, "value_type", pyarrow.null())):
            return "vector"
        whole = pyarrow.types.is_integer(type) or pyarrow.types.is_boolean(type)
        return "float" if pyarrow.types.is_floating(type) else "whole" if whole else "any"

    def records() -> Iterator[dict[str, Json]]:
        nonlocal fields
        with _parquet(path) as table:
            find_columns(reading.wanted(labelled), table.schema_arrow.names, str(path))  # Refuses repeats.
            kinds = {field.name: kind(field.type) for field in table.schema_arrow}
            fields = _fields(kinds, reading, labelled, str(path))
            if labelled and fields.label is None:
                raise _missing(kinds, reading, labelled, str(path))
            names = dict.fromkeys(filter(None, [fields.label, *fields.ids, *fields.content]))
            for part in table.iter_batches(1024, columns=None if reading.keep_columns else [*names]):
                yield from part.to_pylist()

    return UnparsedRows(
        enumerate(records(), 1), lambda item: _row(item[1], fields, reading, f"{path}, row {item[0]}")
    )


def _missing(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> UsageError:
    found = ", ".join(map(repr, list(kinds)[:20])) or "nothing"
    return missing_columns(reading.wanted(labelled), where, f"it has {found}")


def _fields(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> _Fields:
    """All the keys to read from a record: those that `_label_and_content` chooses, and the id columns."""
    fields = _label_and_content(kinds, reading, labelled, where)
    keys = list(kinds)
    if labelled and fields.label is None and not set(LABEL_COLUMNS).isdisjoint(map(column_name, keys)):
        reading.doubt(str(_missing(kinds, reading, labelled, where)))  # Its label is under another key.
    ids = []
    for name in reading.id_columns:
        if (at := find_columns([[name]], keys, where)[0]) is None:
            raise UsageError(f"{where} lacks the column {name!r}; it has {', '.join(map(repr, keys[:20]))}")
        ids.append(keys[at])
    declared = Declared.of_columns(keys, fields.label, fields.content)
    if fields.numbers:
        declared = declared._replace(columns=declared.content_columns, content_columns=())
    return fields._replace(ids=ids, declared=declared)


def _label_and_content(kinds: Mapping[str, str], reading: Reading, labelled: bool, where: str) -> _Fields:
    """Chooses the keys that hold a record's label and its content.

    `kinds` gives each key's type: "vector", "float", "whole" or "any", which every key of JSON is. Unless
    the user or the model names it, the content is the first there is of: a text column, one vector column,
    all the other columns if they are numbers, and a column of image paths.
    """
    keys = list(kinds)
    found = [None if at is None else keys[at] for at in find_columns(reading.wanted(True), keys, where)]
    label = found[0] if labelled else None
    named = [name for name in found[1:] if name is not None]  # The wanted content columns that it has.
    if reading.feature_columns:
        if absent := [name for name in reading.feature_columns if name not in kinds]:
            raise UsageError(f"{where} lacks the column {absent[0]!r}, which is one of this model's features")
        return _Fields(label, [*reading.feature_columns], True)
    is_given = reading.content_column or reading.trained_content
    has_all = len(named) == len(found) - 1
    # A column such as "path" that nobody asked for is the last resort, after vectors and numbers.
    if has_all and (is_given or reading.takes or column_name(named[0]) not in IMAGE_COLUMNS):
        named_kinds = {kinds[name] for name in named}
        are_numbers = "float" in named_kinds and named_kinds <= {"float", "whole"}
        return _Fields(label, named, are_numbers)
    if not is_given:
        others = [key for key in keys if key != found[0] and not _ROW_NUMBER.fullmatch(column_name(key))]
        vectors = [key for key in others if kinds[key] == "vector"]
        vectors = vectors or [
            key for key in others if column_name(key) in _VECTOR_COLUMNS and kinds[key] == "any"
        ]
        if len(vectors) == 1:
            return _Fields(label, vectors)
        if others and all(kinds[key] in ("float", "whole") for key in others):
            return _Fields(label, others, True)
    if has_all:
        return _Fields(label, named)
    raise _missing(kinds, reading, labelled, where)


def _row(record: dict[str, Json], fields: _Fields, reading: Reading, where: str) -> Row:
    value = None if fields.label is None else record[fields.label]
    if isinstance(value, str):
        checked_label(value, where)
        labels = in_cell(value, column_name(fields.label or ""), reading, where)
    else:
        labels = [label for label in typed_labels(value, where) if label != ""]
    return Row(
        labels,
        _content([record[name] for name in fields.content], fields, where),
        declared=fields.declared,
        id=Row.id_of([record[name] for name in fields.ids]),
        columns=list(record.items()) if reading.keep_columns else (),
    )


def _content(values: list[Json], fields: _Fields, where: str) -> str | np.ndarray:
    if fields.numbers:
        return _vector(values, fields, where)
    first = values[0]
    if len(values) == 1 and isinstance(first, list) and first and not isinstance(first[0], str):
        if column_name(fields.content[0]) in TEXT_COLUMNS and all(type(one) is int for one in first):
            raise UsageError(f"{where}: {fields.content[0]} seems to hold token ids; give the text itself")
        return _vector(first, fields, where)
    texts = [
        word for one in values for word in (one if isinstance(one, list) else ["" if one is None else one])
    ]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise UsageError(f"{where}: expected a text in {' and '.join(fields.content)}, not {values!r:.60}")
    return " ".join(map(str, texts))


def _vector(values: list[Json], fields: _Fields, where: str) -> np.ndarray:
    for position, value in enumerate(values):
        if not isinstance(value, int | float) or not abs(value) < 3e38:
            name = fields.content[position if fields.numbers else 0]
            raise UsageError(f"{where}: expected a finite number in {name}, not {value!r:.60}")
    return np.array(values, np.float32)
