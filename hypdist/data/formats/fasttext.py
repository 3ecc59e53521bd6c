"""fastText's format: a text a line, with each label as a word that starts with __label__."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from hypdist.data.files import Line
from hypdist.data.rows import Row
from hypdist.errors import UsageError

LABEL = re.compile(r"(?<!\S)__label__(\S*)")


def read(path: Path, lines: Iterator[Line]) -> Iterator[Row]:
    for number, line in lines:
        if line.strip():
            parts = LABEL.split(line)
            if "" in parts[1::2]:
                raise UsageError(f"{path}, line {number}: __label__ needs a name right after it")
            yield Row([*parts[1::2]], "".join(parts[::2]).strip())
