"""Gathering a model's errors on a labelled file, and writing the report's folder."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hypdist.choices import Json
from hypdist.data import spreadsheets
from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.rows import Label, Locator, Row
from hypdist.errors import UsageError
from hypdist.folders import require_disk
from hypdist.inference.evaluation import Best, Evaluation
from hypdist.inference.output import input_columns
from hypdist.reports import page

_FILES = "classes.csv", "errors.csv", "index.html"
_ERROR_COLUMNS = "row", "label", "label_name", "predicted", "predicted_name", "score", "text"


class Error(NamedTuple):
    """A row whose best class is not among its labels."""

    row: int
    """Its number among the file's rows, from 1."""
    labels: list[Label]
    predicted: Label | None
    score: float
    text: str
    columns: dict[str, Json]
    """The others that the file has, such as an id."""


def require_room(folder: Path) -> None:
    """An earlier report may be replaced, but no one else's files."""
    require_disk(folder, "--report")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; --report takes a folder")
    index = folder / "index.html"
    is_ours = index.is_file() and page.SIGNATURE.encode() in index.read_bytes()[:1000]
    if not is_ours and (taken := [name for name in _FILES if (folder / name).exists()]):
        raise UsageError(f"{folder} has a {taken[0]} that is not a report's; choose another folder")


class Report:
    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._classes = evaluation, evaluation.classes
        self._errors: list[Error] = []
        self._rows = 0

    def add(self, rows: Sequence[Row], dataset: Dataset, batches: list[Best]) -> None:
        """For a part of the file, and what the evaluation found of it."""
        for best in batches:
            for index, predicted, score in zip(*(one[~best.right].tolist() for one in best[:3]), strict=True):
                row, declared = rows[index], rows[index].declared
                labels = [dataset.names[name] for name in dataset.labels.part(index, index + 1).values]
                others = [pair for pair in row.columns if pair[0] in declared.unread_columns]
                self._errors.append(
                    Error(
                        self._rows + index + 1,
                        labels,
                        self._classes.labels[predicted] if predicted >= 0 else None,
                        score,
                        str(row.content) if isinstance(row.content, str | Locator) else "",
                        input_columns(Row([], None, columns=others), dict.fromkeys(_ERROR_COLUMNS)),
                    )
                )
        self._rows += len(rows)

    def write(self, folder: Path, title: str, metrics: dict[str, float], threshold: float | None) -> None:
        """`threshold` is that of the decision rule, if it is one on the best class's score."""
        errors = sorted(self._errors, key=lambda error: -error.score)
        table, names = self._class_table(), _names(self._classes)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
                scratch = Path(name)
                spreadsheets.write(scratch / "classes.csv", page.ClassRow._fields, self._all_classes(table))
                _write_errors(scratch / "errors.csv", errors, names)
                html = page.render(title, metrics, self._evaluation, threshold, table, errors, names)
                (scratch / "index.html").write_text(html, "utf-8", "backslashreplace")
                for file in _FILES:
                    (scratch / file).replace(folder / file)
        except OSError as error:
            raise UsageError(f"cannot write the report in {folder}: {error.strerror or error}") from None

    def _class_table(self) -> list[page.ClassRow]:
        """Of the labels that a row has or is given, those with most rows first."""
        counts, classes = self._evaluation.class_counts(), self._classes
        ids, f1 = classes.ids(counts.labels).tolist(), counts.f1.tolist()
        rows, predicted, right = (column.tolist() for column in counts[1:])
        return [
            page.ClassRow(
                counts.labels[at],
                classes.texts[ids[at]] if classes.texts and ids[at] >= 0 else "",
                rows[at],
                predicted[at],
                right[at],
                right[at] / predicted[at] if predicted[at] else None,
                right[at] / rows[at] if rows[at] else None,
                f1[at],
                self._training_rows(ids[at]),
            )
            for at in np.argsort(-counts.rows, kind="stable").tolist()
        ]

    def _training_rows(self, index: int) -> int | None:
        counts = self._classes.counts
        return 0 if index < 0 else None if counts is None else int(counts[index])

    def _all_classes(self, table: list[page.ClassRow]) -> Iterator[page.ClassRow]:
        """Those, and then the model's other classes."""
        yield from table
        listed, texts = {row.label for row in table}, self._classes.texts
        for index, label in enumerate(self._classes.labels):
            if label not in listed:
                name = texts[index] if texts else ""
                yield page.ClassRow(label, name, 0, 0, 0, None, None, None, self._training_rows(index))


def _names(classes: Classes) -> dict[Label | None, str]:
    return dict(zip(classes.labels, classes.texts, strict=True)) if classes.texts else {}


def _write_errors(path: Path, errors: list[Error], names: dict[Label | None, str]) -> None:
    others = list(dict.fromkeys(name for error in errors for name in error.columns))
    rows = (
        [
            error.row,
            "|".join(map(str, error.labels)),
            "|".join(names.get(label, "") for label in error.labels) if names else "",
            error.predicted,
            names.get(error.predicted),
            error.score,
            error.text,
            *map(error.columns.get, others),
        ]
        for error in errors
    )
    spreadsheets.write(path, [*_ERROR_COLUMNS, *others], rows)
