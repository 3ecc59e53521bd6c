"""Finding files, and reading their bytes or their lines."""

from __future__ import annotations

import contextlib
import glob
import gzip
import io
import itertools
import queue
import sys
import threading
import unicodedata
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from hypdist.data.rows import MAX_LINE, Reading
from hypdist.errors import UsageError
from hypdist.folders import require_disk

STDIN = Path("-")

_BUFFER = 2**20
_TOP_LINES = 10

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
    """Whether line feeds end the lines of the file that starts with `head`.

    A file from an old Mac ends its lines with carriage returns, and has line feeds only inside quoted cells.
    """
    return head.endswith(b"\n") or head.count(b"\n") > head.count(b"\r") - head.count(b"\r\n")


def lines(path: Path) -> Generator[Line]:
    """A UTF-8 file's lines, in Unicode's composed form.

    Among lines that end in a line feed, a carriage return on its own stays in its line.
    """
    number = 0
    with (
        opened(path) as file,
        io.TextIOWrapper(file, "utf-8-sig", newline="\n" if _has_line_feeds(file.peek()) else None) as text,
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


class TextFile(NamedTuple):
    """An open file, whose first lines can be looked at before it is read."""

    path: Path
    top: list[Line]
    """Its first ten lines that are not blank. Of a pipe, those that came before its first pause."""
    lines: Iterator[Line]
    """All of them, from the first."""

    @classmethod
    def open(cls, path: Path, reading: Reading) -> TextFile:
        def checked() -> Iterator[Line]:
            for line in lines(path):
                if "\0" in line[1]:
                    reading.doubt(
                        f"{path}, line {line[0]}: this has a NUL character, as UTF-16 does and text does "
                        "not; save the file as UTF-8"
                    )
                yield line

        if path == STDIN:
            groups, enough = as_available(checked(), 1000, patience=0.2), 1
        else:
            groups, enough = ([line] for line in checked()), _TOP_LINES
        taken: list[Line] = []
        top: list[Line] = []
        for group in groups:
            taken += group
            top += (line for line in group if line[1].strip())
            if len(top) >= enough:
                break
        return cls(path, top[:_TOP_LINES], itertools.chain(taken, itertools.chain.from_iterable(groups)))

    @property
    def is_piped(self) -> bool:
        return self.path == STDIN

    def lines_from(self, number: int) -> Iterator[Line]:
        return itertools.dropwhile(lambda line: line[0] < number, self.lines)

    def filled_lines(self) -> Iterator[Line]:
        return (line for line in self.lines if line[1].strip())

    def without_blank_end(self) -> TextFile:
        """The same file, without the empty lines that editors leave at the end.

        A pipe keeps them: an empty line must be answered at once, before it is known whether more follow.
        """

        def lines() -> Iterator[Line]:
            blank: list[Line] = []
            for line in self.lines:
                blank.append(line)
                if line[1] != "\n":
                    yield from blank
                    blank.clear()

        return self if self.is_piped else self._replace(lines=lines())

    def split_at_carriage_returns(self) -> TextFile:
        """The same file, if a carriage return ends a line too."""

        def pieces(whole: Iterable[Line]) -> Iterator[Line]:
            added = 0
            for number, line in whole:
                parts = line[:-1].split("\r")
                yield from enumerate((f"{part}\n" for part in parts), number + added)
                added += len(parts) - 1

        top = [line for line in pieces(self.top) if line[1].strip()]
        return TextFile(self.path, top[:_TOP_LINES], pieces(self.lines))


def as_available(items: Iterable[Item], size: int, patience: float = 0.002) -> Iterator[list[Item]]:
    """Groups of up to `size` items. A group ends early when its source pauses, as a person or a pipe may.

    `patience` is how many seconds count as a pause for the first group.
    """
    # A thread puts (True, item) for each item, and last (False, the error that stopped it or None).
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
