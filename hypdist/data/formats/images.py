"""Images with labels: a folder with a subfolder a class, a table of paths, or ArrayRecord files."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hypdist.data import array_records, decoding
from hypdist.data.columns import IMAGE_COLUMNS, column_name
from hypdist.data.rows import Locator, Reading, Row, UnparsedRows, as_label
from hypdist.errors import UsageError
from hypdist.terminal import warn

_UNREADABLE = (
    ".heic",
    ".heif",
    ".jxl",
    ".jp2",
    ".svg",
    ".psd",
    ".dcm",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".exr",
)
"""Images in other formats, which must not be left out unnoticed."""
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_CLUTTER = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini")


def is_array_record(path: Path) -> bool:
    return bool(re.search(r"\.array_?record(-\d+-of-\d+)?$", path.name))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in decoding.SUFFIXES


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """It and each folder below, in order, with the names of its files. Links are followed."""
    if (real := os.path.realpath(folder)) in above:
        raise UsageError(f"{folder} is a link to a folder that holds it")
    try:
        entries = [entry for entry in os.scandir(folder) if not _CLUTTER.fullmatch(entry.name)]
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    entries.sort(key=lambda entry: unicodedata.normalize("NFC", entry.name))
    yield folder, [entry.name for entry in entries if not entry.is_dir()]
    for entry in filter(os.DirEntry.is_dir, entries):
        yield from walk(Path(entry), (*above, real))


def _row(path: Path, label: str | None) -> Row:
    locator = Locator(str(path.absolute()))
    decoding.shorter_side(locator)  # Only as a check, which raises for a file that is missing or no image.
    labels = [as_label(unicodedata.normalize("NFC", label))] if label else []
    return Row(labels, locator, id=str(path))


def read_folder(root: Path, reading: Reading, labelled: bool) -> UnparsedRows:
    def found() -> Iterator[tuple[Path, str | None]]:
        """Each image's path and label, which is the name of its folder right inside `root`."""
        others = []  # The files that are not images.
        depths = set()  # How many folders below `root` the images lie: 0 for `root` itself.
        classes = set[str]()
        for folder, names in walk(root):
            below = folder.relative_to(root).parts
            for path in map(folder.joinpath, names):
                if is_image(path):
                    depths.add(len(below))
                    classes.update(name.lower() for name in below[:1])
                    yield path, next(iter(below), None)
                else:
                    if path.suffix.lower() in _UNREADABLE:
                        reading.doubt(f"{path} is in an image format that hypdist does not read; convert it")
                    others.append(path)
        if not depths or (labelled and not any(depths)):
            raise UsageError(
                f"{root} is a folder, so it needs a subfolder of images for each class; or name a file"
            )
        if others:
            warn(f"files that are not named as images are left out: {len(others):,}, such as {others[0]}")
        if labelled and 1 not in depths and (len(classes) == 1 or classes <= _SPLITS):
            reading.doubt(
                f"the classes would be the folders right inside {root}: {', '.join(sorted(classes))}. Those "
                "hold only further folders; name the one whose subfolders are the classes"
            )

    return UnparsedRows(found(), lambda item: _row(*item))


def read_image(path: Path) -> UnparsedRows:
    return UnparsedRows([path], lambda _: _row(path, path.absolute().parent.name))


def read_array_record(path: Path) -> UnparsedRows:
    whole = str(path.absolute())

    def parse(record: int) -> Row:
        content, labels = array_records.read(locator := Locator(whole, record))
        decoding.shorter_side(locator, content)  # Only as a check, as in `_row`.
        return Row(labels, locator, id=str(Locator(str(path), record)))

    return UnparsedRows(range(array_records.count(whole)), parse)


def with_paths_located(table: Path, rows: UnparsedRows, reading: Reading, labelled: bool) -> UnparsedRows:
    """The same rows, with each image path turned into a `Locator`. Paths start from the table's folder.

    A text is a path if --image-column is given or the model takes images. Before there is a model, the
    column's name decides.
    """

    def is_path(row: Row) -> bool:
        if reading.image_column or reading.takes:
            return bool(reading.image_column) or reading.takes == "image"
        names = row.declared.content_columns
        return not reading.text_column and len(names) == 1 and column_name(names[0]) in IMAGE_COLUMNS

    def parse(item: object) -> Row:
        row = rows.parse(item)
        if not is_path(row):
            return row
        if not labelled and (row.content is None or (isinstance(row.content, str) and not row.content)):
            return row._replace(content=None)
        if not isinstance(row.content, str) or not row.content:
            raise UsageError(f"{table}: expected the path of an image, not {row.content!r:.60}")
        # Lines are read in composed form, and a Mac's file names are not.
        forms = [table.parent / row.content, table.parent / unicodedata.normalize("NFD", row.content)]
        located = _row(next(filter(os.path.exists, forms), forms[0]), None).content
        return row._replace(content=located, id=row.content if row.id is None else row.id)

    return UnparsedRows(rows.items, parse)
