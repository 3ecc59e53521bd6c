"""NumPy's and SciPy's files: features `x` and labels `y`, in one archive or in two files."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hypdist.data import files
from hypdist.data.columns import find_columns, missing_columns
from hypdist.data.labels import typed_labels
from hypdist.data.rows import (
    MAX_FEATURES,
    MAX_ID,
    Declared,
    Label,
    Reading,
    Row,
    Sparse,
    UnparsedRows,
)
from hypdist.errors import UsageError

Matrix = Any
"""A NumPy array, or SciPy's compressed rows."""

LABEL_FILES = (".labels.npy", ".labels.npz")


def label_file(path: Path) -> Path | None:
    """The one that stands beside a file of features alone."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return None
    return next((found for name in LABEL_FILES if (found := path.with_suffix(name)).exists()), None)


def read(path: Path, reading: Reading, labelled: bool) -> UnparsedRows:
    """`y` has a label for each row, a list that is filled up with −1, or is a matrix of 0 and 1."""
    x, y = _arrays(path, reading, labelled)
    dense = isinstance(x, np.ndarray)
    most = MAX_FEATURES if dense else MAX_ID
    if x.ndim != 2 or x.dtype.kind not in "fiub" or not 0 < x.shape[1] <= most:
        raise UsageError(
            f"{path}: x must be numbers, (rows, up to {most:,} features), not {x.dtype} {x.shape}"
        )
    count, classes = x.shape[0], None
    if y is not None:
        if isinstance(y, np.ndarray):
            y = np.strings.decode(y, "utf-8", "surrogateescape") if y.dtype.kind == "S" else y
            y = y[:, 0] if y.shape[1:] == (1,) else y
        marks = y.ndim == 2 and np.isin(y if isinstance(y, np.ndarray) else y.data, (0, 1)).all()
        if y.shape[:1] != (count,) or y.ndim > 2 or not (marks or isinstance(y, np.ndarray)):
            raise UsageError(
                f"{path}: y must be {count} labels, or {count} rows of 0 and 1, not {y.dtype} {y.shape}"
            )
        classes = y.shape[1] if marks else None

    def parse(index: int) -> Row:
        where = f"{path}, row {index + 1}"
        ids, values = (None, x[index]) if dense else _entries(x, index)
        if not np.all(np.abs(values.astype(np.float64)) < 3e38):
            raise UsageError(f"{where}: x holds a value that is not finite in float32")
        content = values.astype(np.float32)
        if y is None:
            labels: list[Label] = []
        elif classes:
            marked = np.flatnonzero(y[index]) if isinstance(y, np.ndarray) else _entries(y, index)[0]
            labels = [*marked.tolist()]
        else:
            labels = [label for label in typed_labels(y[index], where) if label != ""]
        if ids is None:
            return Row(labels, content, classes)
        return Row(labels, Sparse(ids.astype(np.int32), content), classes, Declared(x.shape[1]))

    return UnparsedRows(range(count), parse)


def _entries(matrix: Matrix, row: int) -> tuple[np.ndarray, np.ndarray]:
    span = slice(*matrix.indptr[row : row + 2])
    return matrix.indices[span], matrix.data[span]


def _load(path: Path, wanted: list[list[str]]) -> list[Matrix]:
    """The wanted arrays of an archive, or a file's one matrix."""
    with files.opened(path) as file:
        source = file if file.seekable() else io.BytesIO(file.read())
        try:
            if file.peek().startswith(b"\x93NUMPY") or files.suffix(path) == ".npy":
                return [np.lib.format.read_array(source, allow_pickle=False)]
            with np.lib.npyio.NpzFile(source, allow_pickle=False) as archive:
                names = archive.files
                if not {"format", "shape", "data"}.issubset(names):
                    found = find_columns([*wanted], names, str(path))
                    if None in found:
                        raise missing_columns([*wanted], str(path), f"it has {', '.join(names)}")
                    return [archive[names[position]] for position in found if position is not None]
            import scipy.sparse  # Slow to import, and few runs need it.

            source.seek(0)
            matrix = scipy.sparse.load_npz(source).tocsr()
            matrix.check_format()
            matrix.eliminate_zeros()
            return [matrix]
        except UsageError:
            raise
        except (ValueError, KeyError, NotImplementedError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"cannot read {path} as an archive of number or string arrays: {error}"
            ) from None


def _arrays(path: Path, reading: Reading, labelled: bool) -> tuple[Matrix, Matrix | None]:
    wanted = [[reading.text_column or "x"], [reading.label_column or "y"]]
    x, *y = _load(path, wanted[: 1 + labelled])
    if labelled and not y:
        if not (beside := label_file(path)):
            raise UsageError(
                f"{path} holds one matrix, and no labels; save them beside it as {path.stem}.labels.npy, "
                f"or a SciPy matrix of them as {path.stem}.labels.npz"
            )
        y = _load(beside, wanted[1:])
    return x, y[0] if y else None
