"""A model to take away: a run folder's JSON files, and its weights as unpadded safetensors."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.runs import checksums, shortcuts
from hypdist.runs.cards import card, with_new_scores
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import is_vacant, place, replace, staged
from hypdist.runs.record import Record
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.peers import count, is_leader, on_leader
from hypdist.sharding.table import unpadded

_USAGE = "`hypdist predict` and `hypdist.load` open this folder."


class NewIndex(Protocol):
    """An index of the classes to export, from hypdist.inference.index."""

    @property
    def summary(self) -> dict[str, Json]:
        """Its settings and what it measured, for the model card."""

    def write(self, folder: Path, weights_sha256: str) -> None: ...


@contextlib.contextmanager
def _new_folder(target: Any, record: Record, usage: str, index: NewIndex | None = None) -> Iterator[Path]:
    """Yields a scratch folder. On exit, adds the calibration, card and checksums, and moves all to `target`.

    config.json moves last, so that a folder that is only partly filled cannot be opened as an export.
    """
    try:
        with staged(target, last="config.json") as scratch:
            yield (folder := Path(scratch))
            RunFolder(folder).write_calibration(record.calibration)
            text = card(record, usage, index.summary if index else None)
            (folder / "README.md").write_text(text, "utf-8", "backslashreplace")
            for path in folder.iterdir():  # safetensors makes files that only their owner can read.
                shutil.copymode(folder / "README.md", path)
            checksums.write(folder)
            require_vacant(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"cannot write {target}: {getattr(error, 'strerror', None) or error}; nothing was exported"
        ) from None


def require_vacant(out: Path | str) -> None:
    if not is_vacant(target := place(out)):
        raise UsageError(f"{target} exists already; export into a new or empty folder")


def write(out: Path | str, record: Record, model: Model, index: NewIndex | None = None) -> None:
    """Exports the model. Every process must call it: all gather the weights, and the leader writes."""

    def write_files() -> None:
        with _new_folder(place(out), record, _USAGE, index) as scratch:
            folder = RunFolder(scratch)
            arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
            safetensors.numpy.save_file(arrays, folder.weights)
            if count() == 1:  # The shortcut is computed on the mesh, which takes every process.
                shortcuts.write(scratch, record, model)
            checksum = checksums.of(folder.weights)
            if index:
                index.write(scratch, checksum)
            folder.write_description(record, checksum=checksum)

    on_leader(lambda: require_vacant(out))
    weights = unpadded(model, arrays_of(nnx.state(model)), keep=is_leader())
    on_leader(write_files)


def write_program(out: Path | str, record: Record, usage: str, write: Callable[[Path], None]) -> None:
    """Exports a program for another runtime: the files that `write` makes, and a run's JSON files."""

    def write_files() -> None:
        with _new_folder(place(out), record, usage) as scratch:
            write(scratch)
            RunFolder(scratch).write_description(record)

    on_leader(write_files)


def store_calibration(folder: RunFolder, record: Record) -> None:
    """Saves the record's calibration in an existing run or export. An export's card and checksums follow.

    The hierarchy is saved too, as the calibration's `DecisionRule` may answer with a class's ancestor.
    """
    try:
        if record.hierarchy:
            folder.write_hierarchy(record.hierarchy)
        folder.write_calibration(record.calibration)
        if folder.is_export:
            if (readme := folder.path / "README.md").exists():
                replace(readme, with_new_scores(readme.read_bytes(), record))
            checksums.write(folder.path)
    except OSError as error:
        raise UsageError(f"cannot write to {folder.path}: {error.strerror or error}") from None


def read(folder: RunFolder, blueprint: Blueprint) -> nnx.State:
    """An export's weights, checked against their checksum, then padded and sharded for the current mesh."""
    try:
        with contextlib.ExitStack() as stack:
            path = Path(folder.weights)
            if not folder.local:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "weights"
                folder.weights.copy(path)
            saved = safetensors.numpy.load_file(path)
            if (expected := folder.checksum()) and expected != checksums.of(path):
                raise UsageError(f"{folder.weights} is not what was exported; copy or export it again")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {folder.weights}: {error}") from None
    saved = {f"model.{name}": array for name, array in saved.items()}
    if mismatch := blueprint.mismatch({name: array.shape for name, array in saved.items()}):
        raise UsageError(f"{folder.weights} {mismatch}")

    def placed(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        if array.shape != like.shape:
            lacking = [max(0, padded - size) for padded, size in zip(like.shape, array.shape, strict=True)]
            array = np.pad(array, [(0, length) for length in lacking])
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: array[index])

    return blueprint.state_of(
        {name: placed(saved[name], like) for name, like in blueprint.array_shapes().items()}
    )
