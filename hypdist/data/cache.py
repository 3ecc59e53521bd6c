"""Arrays that are prepared once, and then mapped into memory by every process that needs them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.folders import default_cache

_VERSION = 1
"""Raise it when the same source would be prepared differently."""

Arrays = dict[str, np.ndarray]
Append = Callable[..., None]
"""Takes arrays by name, and adds each to the end of its file."""


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def file_stamps(paths: Iterable[Path]) -> list[list[object]] | None:
    """What changes when a file does, even if its date is put back. None for a pipe."""
    stamps = []
    for path in paths:
        if not path.is_file():
            return None
        status = path.stat()
        stamps.append([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path | None = None

    def get(self, key: object, stamp: object, build: Callable[[Append], Json]) -> tuple[Arrays, Json]:
        """The arrays that `build` appends and the JSON that it returns, made anew if `stamp` is new or None.

        Of the processes that share the folder, one builds and the others wait for it.
        """
        root = self.folder or default_cache()
        entry = root / digest([_VERSION, key])[:32]
        try:
            root.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(entry.with_suffix(".lock")):
                if stamp is not None:
                    with contextlib.suppress(OSError, ValueError):  # Absent, stale or damaged.
                        return _open(entry, digest(stamp))
                shutil.rmtree(entry, ignore_errors=True)
                with _writing(entry) as (append, layout):
                    index = {"stamp": digest(stamp), "facts": build(append), "arrays": layout}
                (entry / "index.json").write_text(json.dumps(index))
                return _open(entry, digest(stamp))
        except OSError as error:
            raise UsageError(
                f"cannot write the cache in {root}: {error.strerror}; name another folder with --cache"
            ) from None


@contextlib.contextmanager
def _writing(entry: Path) -> Iterator[tuple[Append, dict[str, Json]]]:
    layout: dict[str, Json] = {}

    def append(**arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            layout.setdefault(name, [array.dtype.str, [0, *array.shape[1:]]])[1][0] += len(array)
            with (entry / name).open("ab") as file:
                file.write(np.ascontiguousarray(array, layout[name][0]).reshape(-1).view(np.uint8).data)

    entry.mkdir()
    try:
        yield append, layout
    except BaseException:
        shutil.rmtree(entry)
        raise


def _open(entry: Path, stamp: str) -> tuple[Arrays, Json]:
    index = json.loads((entry / "index.json").read_text())
    if index["stamp"] != stamp:
        raise ValueError("the source has changed")
    arrays = {
        name: np.asarray(np.memmap(entry / name, dtype, "r", shape=tuple(shape)))
        if all(shape)
        else np.empty(shape, dtype)
        for name, (dtype, shape) in index["arrays"].items()
    }
    return arrays, index["facts"]


class Offsets:
    """Turns the row starts of one chunk after another into those of the whole."""

    def __init__(self) -> None:
        self._end: int | None = None

    def __call__(self, starts: np.ndarray) -> np.ndarray:
        starts = starts if self._end is None else starts[1:] + self._end
        self._end = int(starts[-1])
        return starts
