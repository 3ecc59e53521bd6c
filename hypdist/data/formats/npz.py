"""NumPy archives of dense features `x` and labels `y`."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hypdist.data import files
from hypdist.data.formats.records import checked_label
from hypdist.data.rows import MAX_FEATURES, Reading, Row, find_columns, missing_columns
from hypdist.errors import UsageError


def read(path: Path, reading: Reading, labelled: bool) -> Iterator[Row]:
    """`y` has a label for each row, or is a (rows, classes) matrix of 0 and 1."""
    x, y = _arrays(path, reading, labelled)
    if x.ndim != 2 or x.dtype.kind not in "fiub" or not 0 < x.shape[1] <= MAX_FEATURES:
        raise UsageError(
            f"{path}: x must be numbers, (rows, up to {MAX_FEATURES:,} features), not {x.dtype} {x.shape}"
        )
    if y is not None:
        y = y[:, 0] if y.shape[1:] == (1,) else y
        if y.shape[:1] != x.shape[:1] or y.ndim > 2 or (y.ndim == 2 and not np.isin(y, (0, 1)).all()):
            raise UsageError(
                f"{path}: y must be {len(x)} labels, or {len(x)} rows of 0 and 1, not {y.dtype} {y.shape}"
            )
    for index in range(len(x)):
        where = f"{path}, row {index + 1}"
        if not np.all(np.abs(x[index].astype(np.float64)) < 3e38):
            raise UsageError(f"{where}: x holds a value that is not finite in float32")
        vector = x[index].astype(np.float32)
        if y is None:
            yield Row([], vector)
        elif y.ndim == 2:
            yield Row([*np.flatnonzero(y[index]).tolist()], vector, y.shape[1])
        else:
            label = y[index].item()
            yield Row([] if label == "" or label != label else [checked_label(label, where)], vector)


def _arrays(path: Path, reading: Reading, labelled: bool) -> tuple[np.ndarray, np.ndarray | None]:
    wanted = [[reading.text_column or "x"], [reading.label_column or "y"]][: 1 + labelled]
    with files.opened(path) as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                found = find_columns([*wanted], archive.files, str(path))
                arrays = [archive[archive.files[position]] for position in found if position is not None]
        except (ValueError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"cannot read {path} as an archive of number or string arrays: {error}"
            ) from None
    if len(arrays) < len(wanted):
        raise missing_columns([*wanted], str(path), f"it has {', '.join(archive.files)}")
    if labelled and arrays[1].dtype.kind == "S":
        arrays[1] = np.strings.decode(arrays[1], "utf-8", "surrogateescape")
    return arrays[0], arrays[1] if labelled else None
