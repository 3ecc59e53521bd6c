"""A model to take away: a run folder's JSON files, and its weights as unpadded safetensors."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from hypdist.errors import UsageError
from hypdist.model.blueprint import Blueprint, arrays_of
from hypdist.model.module import Model
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import is_vacant, place, staged
from hypdist.runs.record import Record
from hypdist.sharding.peers import is_leader, on_leader
from hypdist.sharding.table import unpadded


def write(out: Path | str, record: Record, model: Model) -> None:
    target = place(out)

    def require_vacant() -> None:
        if not is_vacant(target):
            raise UsageError(f"{target} exists already; export into a new or empty folder")

    def write_files() -> None:
        try:
            with staged(target, last="config.json") as scratch:  # Without that file it is no export.
                folder = RunFolder(scratch)
                arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
                safetensors.numpy.save_file(arrays, folder.weights)
                folder.write(record, checksum=_checksum(Path(folder.weights)))
                shutil.copymode(folder.path / "config.json", folder.weights)  # It is made private.
                require_vacant()
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"cannot write {target}: {error}") from None

    on_leader(require_vacant)
    weights = unpadded(model, arrays_of(nnx.state(model)), keep=is_leader())
    on_leader(write_files)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(folder: RunFolder, blueprint: Blueprint) -> nnx.State:
    try:
        with contextlib.ExitStack() as stack:
            path = Path(folder.weights)
            if not folder.local:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "weights"
                folder.weights.copy(path)
            saved = safetensors.numpy.load_file(path)
            if (expected := folder.checksum()) and expected != _checksum(path):
                raise UsageError(f"{folder.weights} is not what was exported; copy or export it again")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {folder.weights}: {error}") from None
    saved = {f"model.{name}": array for name, array in saved.items()}
    if mismatch := blueprint.mismatch({name: array.shape for name, array in saved.items()}):
        raise UsageError(f"{folder.weights} {mismatch}")

    def placed(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        if array.shape != like.shape:
            array = np.pad(array, [(0, max(0, n - m)) for n, m in zip(like.shape, array.shape, strict=True)])
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: array[index])

    return blueprint.state_of(
        {name: placed(saved[name], like) for name, like in blueprint.array_shapes().items()}
    )
