"""Checkpoints that lack their index, as formats 1 and 2 saved them under a path such as `run[1]`.

Each process's part is whole. Orbax only failed to find the parts when it came to list them in one index.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorstore
from etils import epath

from hypdist.runs.places import is_local, place

_PARTS = "ocdbt.process_*"


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """Yields a path that Orbax can load: the checkpoint itself, unless it lacks its index.

    Then it is a temporary folder of symbolic links to the checkpoint's files, with an index built there, as
    the run folder may be read-only.
    """
    # A tree is a subfolder that holds one saved pytree, as a part from each process.
    trees = {part.parent for part in Path(checkpoint).glob(f"*/{_PARTS}")} if is_local(checkpoint) else ()
    # A merged tree has an index, manifest.ocdbt, and a data folder, d. With either, it is read as it is,
    # so that an index that was lost later is reported as damage.
    if all((tree / "manifest.ocdbt").exists() or (tree / "d").exists() for tree in trees):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in Path(checkpoint).iterdir():
            copy = Path(scratch) / path.name
            if path not in trees:
                copy.symlink_to(path)
                continue
            copy.mkdir()
            for inner in path.iterdir():
                (copy / inner.name).symlink_to(inner)
            index = _store(copy)
            for part in copy.glob(_PARTS):
                _store(part).experimental_copy_range_to(index).result()
        yield place(scratch)


def _store(folder: Path) -> tensorstore.KvStore:
    base = {"driver": "file", "path": f"{folder}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=_CONTEXT).result()


_CONTEXT = tensorstore.Context()
