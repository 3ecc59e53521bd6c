"""Arrays that are prepared once, and then mapped into memory by every process that needs them.

No lock is used, as none need hold across hosts. An entry is built in a folder whose name no other has, and
is published by renaming that folder. It never changes afterwards.

An entry's key says what it is of, such as a file's path. Its stamp says which version of that it is, such as
the file's size and date. A team of processes can share the work of making one: the work is cut into blocks,
called turns, which are dealt to the members in rotation.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import heapq
import itertools
import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.folders import default_cache, require_disk, this_machine
from hypdist.sharding import peers

_VERSION = 3
"""Raise it when the same source would be prepared differently."""

_UNFINISHED = ".partial"
_ABANDONED_SECONDS = 7 * 24 * 3600

Item = TypeVar("Item")
Arrays = dict[str, np.ndarray]
Append = Callable[..., None]
"""Takes arrays by name, and adds each to the end of its file."""


class Piece(NamedTuple):
    """Some arrays and JSON that one process prepared for an entry. A turn may give several pieces."""

    turn: int
    """Counts that process's own turns from 0. The team's pieces are merged by turn, and then by member."""
    arrays: Arrays
    facts: Json = None


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def file_stamps(paths: Iterable[Path]) -> list[list[object]] | None:
    """What changes when a file does, even if its date is put back. None for a pipe."""
    stamps = []
    for path in paths:
        if not (path.is_file() or path.is_dir()):
            return None
        status = path.stat()
        stamps.append([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path | None = None
    team: tuple[int, ...] = ()
    """The processes that prepare together, and so must make the same calls. Empty for one on its own."""

    def __post_init__(self) -> None:
        require_disk(self.folder, "--cache")

    def with_peers(self, sources: object) -> Cache:
        """All processes call it. Those that see the same folder and have the same `sources` become a team."""
        if peers.count() == 1:
            return self
        with self.writing() as root:
            (marker := root / f"here-{uuid.uuid4().hex}").touch()
            try:
                seen = [(root / name).exists() for name in peers.all_gather(marker.name)]
                views = peers.all_gather(view := digest([seen, sources]))
            finally:
                marker.unlink()
        team = tuple(index for index, other in enumerate(views) if other == view)
        return Cache(self.folder, team if len(team) > 1 else ())

    @property
    def _rank(self) -> int:
        return self.team.index(peers.index()) if self.team else 0

    def has_turn(self, number: int) -> bool:
        return not self.team or number % len(self.team) == self._rank

    def turns(self, items: Iterable[Item]) -> Iterator[Item]:
        """This process's share of the items, which the team takes in turn."""
        return itertools.islice(items, self._rank, None, len(self.team) or 1)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives its folder, and reports an `OSError` as a fault of that folder."""
        root = Path(self.folder or default_cache())
        try:
            root.mkdir(parents=True, exist_ok=True)
            yield root
        except OSError as error:
            raise UsageError(
                f"cannot write the cache in {root}: {error.strerror}; name another folder with --cache"
            ) from None

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder, which is removed afterwards, or some days after its process was killed."""
        with self.writing() as root:
            for other in root.glob("scratch-*"):
                with contextlib.suppress(OSError):
                    if _is_abandoned(other):
                        shutil.rmtree(other)
            (folder := root.absolute() / f"scratch-{uuid.uuid4().hex}").mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def get(
        self,
        key: object,
        stamp: object,
        build: Callable[[Append, Iterable[Piece]], Json],
        pieces: Iterable[Piece] = (),
    ) -> tuple[Arrays, Json]:
        """The entry for `key` and `stamp`, which is built if the cache lacks it.

        An entry is the arrays that `build` appends and the JSON that it returns. `pieces` is this process's
        share of the work, and is iterated only if the entry is missing. The team's first member then calls
        `build` with all the members' pieces, in order. With a stamp of None, each process builds alone, and
        nothing is kept.
        """
        team = self.team if stamp is not None else ()
        first = not team or not self._rank
        key_prefix = _key_prefix(key)
        prefix = f"{key_prefix}{digest(stamp)[:24]}-"
        with self.writing() as root:
            existing, entry = _find(root, prefix) if first and stamp is not None else (None, None)
            new = f"{prefix}{_machine()}-{uuid.uuid4().hex}"
            # All use the first member's folder names: for the entry it found, or else the one to build.
            existing, new = peers.all_gather([existing, new], team)[0]
            if existing:
                return entry or _open(root / existing)
            (scratch := root / (new + _UNFINISHED)).mkdir(exist_ok=True)
            try:
                if team:
                    pieces = self._pooled(scratch, pieces)
                if first:
                    entry = _build(scratch, build, pieces)
                    if stamp is not None:
                        _publish(scratch, root / new, key_prefix, prefix)
                        # Workers map arrays by file name, so open them again under their final names.
                        with contextlib.suppress(OSError):
                            entry = _open(root / new)
                peers.all_gather(None, team)  # The others wait here until it is published.
            finally:
                if first:  # Mapped files outlive their names.
                    shutil.rmtree(scratch, ignore_errors=True)
            return entry or _open(root / new)

    def forget(self, key: object) -> None:
        with self.writing() as root:
            for entry in root.glob(f"{_key_prefix(key)}*"):
                if entry.suffix != _UNFINISHED:
                    shutil.rmtree(entry, ignore_errors=True)

    def _pooled(self, scratch: Path, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Saves this process's pieces in `scratch`, and returns a lazy iterator over the whole team's."""
        made = 0
        for made, (turn, arrays, facts) in enumerate(pieces, 1):
            notes = np.frombuffer(json.dumps([turn, facts]).encode(), np.uint8)
            np.savez(scratch / f"{self._rank}-{made}.npz", notes, allow_pickle=False, **arrays)

        def of_member(rank: int, count: int) -> Iterator[Piece]:
            for number in range(1, count + 1):
                with np.load(path := scratch / f"{rank}-{number}.npz") as archive:
                    arrays = dict(archive)
                path.unlink()
                turn, facts = json.loads(arrays.pop("arr_0").tobytes())
                yield Piece(turn, arrays, facts)

        members = itertools.starmap(of_member, enumerate(peers.all_gather(made, self.team)))
        return heapq.merge(*members, key=lambda piece: piece.turn)


def _key_prefix(key: object) -> str:
    """How the folder names of this key's entries start. The stamp, the machine and a random part follow."""
    return f"{digest([_VERSION, key])[:24]}-"


def _machine() -> str:
    return digest(this_machine())[:8]


def _find(root: Path, prefix: str) -> tuple[str | None, tuple[Arrays, Json] | None]:
    for path in sorted(root.glob(f"{prefix}*")):
        if path.suffix != _UNFINISHED:
            try:
                return path.name, _open(path)
            except ValueError:  # Damaged.
                shutil.rmtree(path, ignore_errors=True)
            except OSError:  # Being removed, or another user's.
                pass
    return None, None


def _build(
    folder: Path, build: Callable[[Append, Iterable[Piece]], Json], pieces: Iterable[Piece]
) -> tuple[Arrays, Json]:
    layout: dict[str, Json] = {}

    def append(**arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            dtype, shape = layout.setdefault(name, [array.dtype.str, [0, *array.shape[1:]]])
            if shape[1:] != [*array.shape[1:]] or not np.can_cast(array.dtype, dtype):
                raise UsageError(
                    f"the examples must all have one shape and type: after {shape[0]:,} of {np.dtype(dtype)} "
                    f"{tuple(shape[1:])} comes one of {array.dtype} {array.shape[1:]}; pad or convert them"
                )
            shape[0] += len(array)
            with (folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)

    index = {"facts": build(append, pieces), "arrays": layout}
    (folder / "index.json").write_text(json.dumps(index))
    return _open(folder)


def _publish(scratch: Path, target: Path, key_prefix: str, prefix: str) -> None:
    """Renames `scratch` to `target`, and removes this machine's entries of the same key and another stamp.

    Another host may still be using its own entries, so those are removed only once they are old.
    """
    scratch.rename(target)
    for other in target.parent.glob(f"{key_prefix}*"):
        ours = f"-{_machine()}-" in other.name and other.suffix != _UNFINISHED
        with contextlib.suppress(OSError):
            if (_is_abandoned(other) or (ours and not other.name.startswith(prefix))) and other != target:
                shutil.rmtree(other)


def _is_abandoned(folder: Path) -> bool:
    return time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS


def _open(entry: Path) -> tuple[Arrays, Json]:
    index = json.loads((entry / "index.json").read_text())
    arrays = {
        name: np.asarray(np.memmap(entry / name, dtype, "r", shape=tuple(shape)))
        if all(shape)
        else np.empty(shape, dtype)
        for name, (dtype, shape) in index["arrays"].items()
    }
    return arrays, index["facts"]
