"""Writing answers beside the input's columns, as CSV, TSV, Parquet or JSON Lines."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hypdist.choices import Json
from hypdist.data import spreadsheets
from hypdist.data.rows import Label, Row
from hypdist.errors import UsageError, printable
from hypdist.folders import require_disk
from hypdist.inference.answers import Prediction

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")

Answered = Iterable[Sequence[tuple[Row, Prediction]]]
"""Groups of rows, each with its answer."""
Record = dict[str, Json]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which columns a prediction gets in the output. `nested` and `flat` give their values."""

    top_k: int
    has_decision: bool
    names: Mapping[Label, str] | None
    """The name to show beside each label, or None if no class has one."""

    def nested(self, prediction: Prediction) -> Record:
        """With a list of the labels, and one of their scores."""
        answer: Record = {"labels": prediction.labels, "scores": prediction.scores}
        if self.names is not None:
            answer["names"] = list(map(self.names.get, prediction.labels))
        return answer | self._decision(prediction)

    def flat(self, prediction: Prediction) -> Record:
        """With columns for each rank, for a spreadsheet. The labels of a decision have bars between them."""
        answer: Record = {
            name: "|".join(map(str, value)) if isinstance(value, list) else value
            for name, value in self._decision(prediction).items()
        }
        for rank in range(self.top_k):
            label = prediction.labels[rank] if rank < len(prediction.labels) else None
            score = prediction.scores[rank] if rank < len(prediction.scores) else None
            answer[f"label_{rank + 1}"] = label
            if self.names is not None:
                answer[f"name_{rank + 1}"] = self.names.get(label)  # type: ignore[arg-type]
            answer[f"score_{rank + 1}"] = score
        return answer

    def _decision(self, prediction: Prediction) -> Record:
        if not self.has_decision:
            return {}
        decision = prediction.decision
        if self.names is None:
            return {"decision": decision}
        if isinstance(decision, list):
            return {"decision": decision, "decision_name": [self.names.get(one, "") for one in decision]}
        return {"decision": decision, "decision_name": None if decision is None else self.names.get(decision)}


def json_line(record: Record) -> str:
    return printable(json.dumps(record, ensure_ascii=False, default=str))


def require_new(path: Path) -> None:
    require_disk(path, "--output")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"--output {path} must end in one of {', '.join(SUFFIXES)}")
    if path.exists():
        raise UsageError(
            f"{path} exists already, and may hold someone's review; remove it, or name another file"
        )
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")


def write(path: Path, groups: Answered, layout: Layout) -> None:
    """Holds one group in memory at a time. The file appears only once it is whole."""
    suffix = path.suffix.lower()
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as name:
            scratch = Path(name)
            if suffix == ".parquet":
                _write_parquet(scratch / "whole", groups, layout)
            elif suffix == ".jsonl":
                with (scratch / "whole").open("w", encoding="utf-8") as file:
                    for row, prediction in (pair for group in groups for pair in group):
                        answer = layout.nested(prediction)
                        print(json_line(input_columns(row, answer) | answer), file=file)
            else:
                _write_table(scratch / "whole", groups, layout, "\t" if suffix == ".tsv" else ",")
            require_new(path)
            (scratch / "whole").rename(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def input_columns(row: Row, taken: Mapping[str, object]) -> Record:
    """A row's columns in the input, or else its id, if any. A name that is `taken` gets "input_" in front."""
    columns: Record = {}
    for name, value in row.columns or ([] if row.id is None else [("id", row.id)]):
        while name in taken or name in columns:
            name = f"input_{name}"
        columns[name] = value
    return columns


def _write_table(path: Path, groups: Answered, layout: Layout, delimiter: str) -> None:
    """Writes CSV or TSV. The rows wait in a temporary file until the header is known.

    That is only at the end, as any line of a JSON Lines input may bring a new column.
    """
    answer_columns = layout.flat(Prediction([], []))
    names: dict[str, None] = {}  # The input's columns, as an ordered set.
    with path.with_name("rows").open("w+", encoding="ascii") as spool:
        for row, prediction in (pair for group in groups for pair in group):
            given = input_columns(row, answer_columns)
            names |= dict.fromkeys(given)
            print(json.dumps(given | layout.flat(prediction), default=str), file=spool)
        spool.seek(0)
        header = [*names, *answer_columns]
        spreadsheets.write(path, header, (map(json.loads(line).get, header) for line in spool), delimiter)


def _write_parquet(path: Path, groups: Answered, layout: Layout) -> None:
    """Each group is kept as a file of its own, until the types of all are known."""
    import pyarrow as pa  # Slow to import.
    import pyarrow.parquet as pq

    answer_columns = layout.nested(Prediction([], []))
    types: dict[str, list[Any]] = {}
    parts: list[Path] = []
    for group in groups:
        records = [
            input_columns(row, answer_columns) | layout.nested(prediction) for row, prediction in group
        ]
        names = dict.fromkeys(name for record in records for name in record)
        table = pa.table({name: _array([record.get(name) for record in records]) for name in names})
        for field in table.schema:
            types.setdefault(field.name, []).append(field.type)
        parts.append(path.with_name(str(len(parts))))
        pq.write_table(table, parts[-1])
    order = [*(name for name in types if name not in answer_columns), *answer_columns]
    schema = pa.schema({name: _common_type(types.get(name, [pa.null()])) for name in order})
    with pq.ParquetWriter(path, schema) as writer:
        for table in map(pq.read_table, parts):
            writer.write_table(pa.table(list(_columns_as(schema, table)), schema=schema))


def _array(values: list[Json]) -> Any:
    """Values of several types become texts."""
    import pyarrow as pa

    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        return pa.array(list(map(_as_text, values)))


def _as_text(value: Json) -> Json:
    if isinstance(value, list):
        return [None if one is None else printable(str(one)) for one in value]
    return None if value is None else printable(str(value))


def _common_type(types: list[Any]) -> Any:
    import pyarrow as pa

    try:
        return pa.unify_schemas(
            [pa.schema({"": one}) for one in set(types)], promote_options="permissive"
        ).types[0]
    except pa.ArrowException:
        return pa.list_(pa.string()) if any(map(pa.types.is_list, types)) else pa.string()


def _columns_as(schema: Any, table: Any) -> Iterator[Any]:
    import pyarrow as pa

    for field in schema:
        is_there = field.name in table.schema.names
        yield table[field.name].cast(field.type) if is_there else pa.nulls(len(table), field.type)
