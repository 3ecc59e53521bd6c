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
    """A misclassified row: its best (highest-ranked) class is not among its true labels."""

    row: int
    """Its number among the file's rows, from 1."""
    labels: list[Label]
    predicted: Label | None
    """The label of its best class, or None if the model ranked no class for it."""
    score: float
    """The score of its best class."""
    text: str
    """Its text or its image's path. Empty if the input is a vector of features."""
    columns: dict[str, Json]
    """The file's columns that are neither the label nor the input, such as an id."""


def require_room(folder: Path) -> None:
    """Raises `UsageError` unless `folder` is a safe place to write a report.

    It must be on a disk, and need not exist yet. Only an earlier report's files may be overwritten.
    """
    require_disk(folder, "--report")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; --report takes a folder")
    index = folder / "index.html"
    is_ours = index.is_file() and page.SIGNATURE.encode() in index.read_bytes()[:1000]
    if not is_ours and (taken := [name for name in _FILES if (folder / name).exists()]):
        raise UsageError(f"{folder} has a {taken[0]} that is not a report's; choose another folder")


class Report:
    """Collects the rows that an evaluation gets wrong, and writes the folder of `eval --report`."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._classes = evaluation, evaluation.classes
        self._errors: list[Error] = []
        self._rows_seen = 0

    def add(self, rows: Sequence[Row], dataset: Dataset, batches: list[Best]) -> None:
        """Records the errors in the next part of the file.

        `dataset` was made from `rows`, and `batches` is what `Evaluation.add` returned for it.
        """
        for best in batches:
            wrong = ~best.right
            indices, class_ids, scores = best.rows[wrong], best.ids[wrong], best.scores[wrong]
            for index, class_id, score in zip(
                indices.tolist(), class_ids.tolist(), scores.tolist(), strict=True
            ):
                row = rows[index]
                # A dataset stores each row's labels as indices into `dataset.names`. These are not class ids.
                label_indices = dataset.labels.part(index, index + 1).values
                self._errors.append(
                    Error(
                        row=self._rows_seen + index + 1,
                        labels=[dataset.names[label_index] for label_index in label_indices],
                        predicted=self._classes.labels[class_id] if class_id >= 0 else None,
                        score=score,
                        text=str(row.content) if isinstance(row.content, str | Locator) else "",
                        columns=_other_columns(row),
                    )
                )
        self._rows_seen += len(rows)

    def write(self, folder: Path, title: str, metrics: dict[str, float], threshold: float | None) -> None:
        """Writes index.html, classes.csv and errors.csv in `folder`.

        `threshold` is the score from which the model's decision rule accepts a prediction, or None if the
        model has no such rule.
        """
        errors = sorted(self._errors, key=lambda error: -error.score)
        table = self._class_table()
        names = _names(self._classes)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The files go to a temporary folder first, so that a failed write leaves an earlier report whole.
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
        """One entry for each label that is true or predicted at least once, those with most rows first."""
        counts = self._evaluation.class_counts()
        texts = self._classes.texts
        class_ids = self._classes.ids(counts.labels).tolist()  # -1 for a label that the model lacks.
        f1 = counts.f1.tolist()
        rows, predicted, right = counts.rows.tolist(), counts.predicted.tolist(), counts.right.tolist()
        return [
            page.ClassRow(
                label=counts.labels[at],
                name=texts[class_ids[at]] if texts and class_ids[at] >= 0 else "",
                rows=rows[at],
                predicted=predicted[at],
                right=right[at],
                precision=right[at] / predicted[at] if predicted[at] else None,
                recall=right[at] / rows[at] if rows[at] else None,
                f1=f1[at],
                training_rows=self._training_rows(class_ids[at]),
            )
            for at in np.argsort(-counts.rows, kind="stable").tolist()
        ]

    def _training_rows(self, class_id: int) -> int | None:
        """How many training rows had this class, or None if the run did not count them."""
        if class_id < 0:  # The model does not have this label.
            return 0
        counts = self._classes.counts
        return None if counts is None else int(counts[class_id])

    def _all_classes(self, table: list[page.ClassRow]) -> Iterator[page.ClassRow]:
        """The rows of classes.csv: those of `table`, and then the model's other classes."""
        yield from table
        listed, texts = {row.label for row in table}, self._classes.texts
        for class_id, label in enumerate(self._classes.labels):
            if label not in listed:
                yield page.ClassRow(
                    label=label,
                    name=texts[class_id] if texts else "",
                    rows=0,
                    predicted=0,
                    right=0,
                    precision=None,
                    recall=None,
                    f1=None,
                    training_rows=self._training_rows(class_id),
                )


def _other_columns(row: Row) -> dict[str, Json]:
    """The columns that are neither label nor input. A name that errors.csv uses gets "input_" in front."""
    unread = [(name, value) for name, value in row.columns if name in row.declared.unread_columns]
    # `input_columns` does the renaming. It takes a whole row, so it gets one that holds only these columns.
    stripped_row = Row(labels=[], content=None, columns=unread)
    return input_columns(stripped_row, taken=dict.fromkeys(_ERROR_COLUMNS))


def _names(classes: Classes) -> dict[Label | None, str]:
    """Maps each label to its class's text, shown as its name. Empty if the classes have no texts."""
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
