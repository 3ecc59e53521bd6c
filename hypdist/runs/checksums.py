"""An export's SHA256SUMS, in the format that `sha256sum -c` reads."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

from hypdist.errors import UsageError

NAME = "SHA256SUMS"
_CARD = "README.md"
"""The model card is not verified: no prediction depends on it, and people edit it before they publish."""

AnyPath = Any
"""A `pathlib.Path`, or an `etils.epath.Path`, which may be in a bucket."""


def of(path: AnyPath) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            total.update(block)
    return total.hexdigest()


def write(folder: AnyPath) -> None:
    files = sorted(path for path in folder.iterdir() if path.name != NAME and path.is_file())
    (folder / NAME).write_text("".join(f"{of(path)}  {path.name}\n" for path in files))


def verify(folder: AnyPath, skip: Collection[str] = ()) -> None:
    """Raises if a file listed in SHA256SUMS is missing or changed. A run folder has no list, and passes."""
    if not (folder / NAME).exists():
        return
    present = {path.name for path in folder.iterdir()}
    for line in (folder / NAME).read_bytes().decode(errors="replace").splitlines():
        expected, _, name = line.partition("  ")
        if not name or name == _CARD or name in skip:
            continue
        if name not in present or of(folder / name) != expected:
            state = "is not what was exported" if name in present else "is missing"
            raise UsageError(f"{folder / name} {state}; copy or export the model again")
