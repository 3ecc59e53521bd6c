"""The arguments of `predict` and `evaluate`, as NumPy, SciPy and pandas users hold them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hypdist.data.classes import Classes
from hypdist.data.labels import marked, matrix_width, normalised, typed_labels, without_padding
from hypdist.data.rows import Label
from hypdist.errors import UsageError

SOURCE = "the input"


def count(values: Any) -> int:
    if isinstance(values, str):
        raise UsageError("expected a list of texts; put this one in a list")
    return values.shape[0] if hasattr(values, "shape") else len(values)


def examples(values: Any, columns: Sequence[str] | None) -> Any:
    """`values` in a form that gives its rows when iterated, which a data frame does not.

    `columns` are the model's feature columns, to take from a data frame in that order.
    """
    if hasattr(values, "tocsr"):
        return values.tocsr()
    if not hasattr(values, "columns"):
        return values
    if absent := [name for name in columns or () if name not in values.columns]:
        raise UsageError(f"{SOURCE} lacks the column {absent[0]!r}, which is one of this model's features")
    matrix = np.asarray(values[list(columns)] if columns else values)
    if matrix.shape[1] == 1 and isinstance(matrix[0, 0], str):
        return matrix[:, 0].tolist()
    try:
        return matrix.astype(np.float32)
    except (TypeError, ValueError):
        raise UsageError("a data frame must have one column of texts, or only columns of numbers") from None


def label_lists(values: Any, classes: Classes) -> list[list[Label]]:
    """From a label or a list for each row, or from a matrix of 0 and 1 with a column for each class."""
    if hasattr(values, "tocsr"):
        marks, names = (values != 0).tocsr(), classes.of_columns(values.shape[1], SOURCE)
        return [[names[i] for i in marks.indices[a:b]] for a, b in itertools.pairwise(marks.indptr)]
    headings = list(getattr(values, "columns", ()))
    given = list(np.asarray(values) if headings else values)
    rows = [normalised(typed_labels(row, SOURCE)) for row in given]
    # A data frame may have columns for just two of the classes, so their count cannot rule out a matrix.
    if width := matrix_width(rows, SOURCE, 2 if headings else len(classes)):
        named = headings != [*range(width)] and (classes.ids(headings) >= 0).any()
        names = typed_labels(headings, SOURCE) if named else classes.of_columns(width, SOURCE)
        return [[names[int(column)] for column in marked(row, width, SOURCE)] for row in rows]
    if classes.lookalikes(-1):  # −1 is a class of this model, so it is not padding.
        return rows
    # A list of just −1 is all padding, while a bare −1 is a label.
    return [
        [] if row == [-1] and np.ndim(one) else without_padding(row)
        for row, one in zip(rows, given, strict=True)
    ]
