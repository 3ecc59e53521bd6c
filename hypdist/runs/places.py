"""Writing to a disk or a bucket. Like Orbax, it goes through etils.epath."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from etils import epath

from hypdist.errors import UsageError
from hypdist.folders import address
from hypdist.private_apis import UncachedListings

_STAGING = ".partial-"


class _DiskPath(type(epath.Path())):  # type: ignore[misc]
    """A local path whose `glob` takes the folder's own name literally.

    epath reads that name as a part of the pattern, so Orbax would find nothing under `run[1]`.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self))  # noqa: PTH207


class _BucketPath(UncachedListings, type(epath.Path())):  # type: ignore[misc]
    """A path in a bucket that never caches a folder's listing, as other processes may change the folder.

    Constructing one makes no connection.
    """


def place(path: object) -> epath.Path:
    """Turns a local path or a bucket's URL into an epath. Raises for one that cannot be used."""
    if not (url := address(path)):
        whole = os.path.abspath(str(path))  # noqa: PTH100
        if address(epath.Path(whole)):  # epath turns some local paths, such as /gs/..., into URLs.
            raise UsageError(f"Orbax takes {whole} for a bucket's address; reach it through a symbolic link")
        return _DiskPath(str(path))
    if not url.startswith(("gs:", "s3:", "az:")):
        raise UsageError(f"cannot use {url}: give a folder, or a bucket such as gs://bucket/run")
    if odd := re.search(r"[][*?#]", url):
        raise UsageError(f"cannot use {url}: in a bucket's path, {odd[0]} has a meaning of its own")
    return _BucketPath(url)


def require_usable_by_orbax(folder: epath.Path, argument: str = "--out") -> None:
    """Refuses a path on which Orbax would fail only at the first checkpoint, or would write it elsewhere."""
    if not is_local(folder):
        if not str(folder).startswith("gs:"):
            raise UsageError(f"Orbax writes checkpoints to a disk or to gs://, and not to {folder}")
    elif odd := re.search(r"\\|gs:/|\.__lock/|[\ud800-\udfff]", folder.resolve().as_posix() + "/"):
        raise UsageError(
            f"Orbax cannot keep checkpoints under a path with {odd[0]!r} in it; choose another {argument}"
        )


def is_local(path: epath.Path | Path) -> bool:
    return not address(path)


def names_in(folder: epath.Path) -> list[str]:
    """The sorted names in a folder. A missing folder counts as empty, as a bucket has no empty folders."""
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def make_folder(folder: epath.Path) -> None:
    if is_local(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove(path: epath.Path) -> None:
    """Deletes a file or a folder, if it exists. A symbolic link's target is the user's, and is kept."""
    if is_local(path) and (Path(path).is_symlink() or not path.is_dir()):
        Path(path).unlink(missing_ok=True)
    else:
        path.rmtree(missing_ok=True)


def replace(path: epath.Path | Path, content: bytes) -> None:
    """Writes a file atomically, so that a crash leaves the old file, and two writers leave a whole one."""
    if not is_local(path):
        path.write_bytes(content)
        return
    partial = path.with_name(f"{_STAGING}{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_vacant(folder: epath.Path) -> bool:
    """Whether the folder is missing or empty. Scratch files that a killed writer left do not count."""
    return (
        all(name.startswith(_STAGING) for name in names_in(folder))
        if folder.is_dir()
        else not folder.exists()
    )


@contextlib.contextmanager
def staged(folder: epath.Path, last: str = "") -> Iterator[Path]:
    """Yields a local scratch folder, and on exit moves its files into `folder`. A failure leaves nothing.

    The file named `last` moves after all the others, so its presence shows that the folder is whole.
    """
    local = is_local(folder)
    with contextlib.ExitStack() as undo:
        if local:
            for missing in reversed([folder, *folder.parents]):
                if not missing.exists():
                    missing.mkdir()
                    undo.callback(missing.rmdir)
        if local and last:
            for name in names_in(folder):
                if name.startswith(_STAGING):  # What a killed writer left.
                    remove(folder / name)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder if local else None) as name:
            yield (scratch := Path(name))
            files = [path for path in scratch.rglob("*") if path.is_file()]
            for path in sorted(files, key=lambda path: path.name == last):
                target = folder / path.relative_to(scratch)
                make_folder(target.parent)
                undo.callback(target.unlink, missing_ok=True)
                if local:
                    path.replace(target)
                    continue
                with path.open("rb") as source, target.open("wb") as sink:
                    shutil.copyfileobj(source, sink, 2**24)
        undo.pop_all()
