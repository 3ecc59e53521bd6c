"""Finding files, and reading their bytes or their lines."""

from __future__ import annotations

import contextlib
import glob
import gzip
import io
import queue
import sys
import threading
import unicodedata
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from hypdist.data.rows import MAX_LINE, Reading
from hypdist.errors import UsageError
from hypdist.folders import require_disk
from hypdist.terminal import warn

STDIN = Path("-")

_BUFFER = 2**20

Line = tuple[int, str]
"""A line's number from 1, and its text with "\\n" at the end."""

Item = TypeVar("Item")


def expand(pattern: Path | str) -> list[Path]:
    """The file of that name; failing that, the files that match it as a glob, in order."""
    if Path(pattern).exists():
        return [Path(pattern)]
    return [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))] or [Path(pattern)]  # noqa: PTH207


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The bytes of a file, unzipped if its name ends in .gz."""
    require_disk(path, "a data file")
    try:
        with (
            io.BufferedReader(gzip.open(path), _BUFFER)
            if path.suffix.lower() == ".gz"
            else open(sys.stdin.fileno() if path == STDIN else path, "rb", _BUFFER, closefd=path != STDIN)
        ) as file:
            yield cast(io.BufferedReader, file)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _has_line_feeds(head: bytes) -> bool:
    """Whether they end this file's lines. One that old Macs saved has them only inside quoted cells."""
    return head.endswith(b"\n") or head.count(b"\n") > head.count(b"\r") - head.count(b"\r\n")


def lines(path: Path, literal: bool = False) -> Generator[Line]:
    """A UTF-8 file's lines, in Unicode's composed form.

    Among lines that end in a line feed, a carriage return on its own is text, unless `literal`.
    """
    number = 0
    with (
        opened(path) as file,
        io.TextIOWrapper(
            file, "utf-8-sig", newline="\n" if not literal and _has_line_feeds(file.peek()) else None
        ) as text,
    ):
        try:
            while line := text.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise UsageError(
                        f"{path}, line {number}: a line may have {MAX_LINE:,} characters at most"
                    )
                # Files joined with cat keep their byte-order marks.
                line = unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
                yield number, line.rstrip("\r\n") + "\n"
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise UsageError(
                f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8"
            ) from None


def without_blanks(
    path: Path,
    rows: Iterable[tuple[int, Item]],
    filled: Callable[[Item], object],
    reading: Reading,
    labelled: bool,
) -> Iterator[tuple[int, Item]]:
    """Answers are matched to rows by their order, so where there are no labels a gap is reported."""
    gap = None
    for row in rows:
        if not (reading.keep_blank or filled(row[1])):
            gap = gap or row[0]
            continue
        if gap and not labelled:
            warn(f"{path}, line {gap}: blank rows get no answer; --keep-blank gives each one")
            labelled = True
        yield row


def as_available(items: Iterable[Item], size: int, patience: float = 0.002) -> Iterator[list[Item]]:
    """Groups of up to `size` items. A group ends early when its source pauses, as a person or a pipe may.

    `patience` is how many seconds count as a pause for the first group.
    """
    waiting: queue.Queue[tuple[bool, Any]] = queue.Queue(size)

    def pump() -> None:
        try:
            for item in items:
                waiting.put((True, item))
        except Exception as error:  # Raised again below.
            waiting.put((False, error))
        else:
            waiting.put((False, None))

    threading.Thread(target=pump, daemon=True).start()
    group: list[Item] = []
    while True:
        try:
            more, item = waiting.get(timeout=patience if group else None)
        except queue.Empty:
            pass
        else:
            if not more:
                break
            group.append(item)
            if len(group) < size:
                continue
        yield group
        group, patience = [], 0.002
    if group:
        yield group
    if item is not None:
        raise item
