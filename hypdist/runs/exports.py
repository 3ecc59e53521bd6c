"""A model to take away: a run folder's JSON files, and its weights as unpadded safetensors."""

from __future__ import annotations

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
from hypdist.runs.record import Record
from hypdist.sharding.processes import on_leader
from hypdist.sharding.table import unpadded


def write(out: Path, record: Record, model: Model) -> None:
    weights = unpadded(model, arrays_of(nnx.state(model)))

    def write_files() -> None:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise UsageError(f"{out} exists already; export into a new or empty folder")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=out.absolute().parent) as scratch:
                folder = RunFolder(Path(scratch) / "export")
                folder.write(record)
                arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
                safetensors.numpy.save_file(arrays, folder.weights)
                shutil.copymode(folder.path / "config.json", folder.weights)  # It is made private.
                folder.path.replace(out.absolute())
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"cannot write {out}: {error}") from None

    on_leader(write_files)


def read(folder: RunFolder, blueprint: Blueprint) -> nnx.State:
    try:
        saved = safetensors.numpy.load_file(folder.weights)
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
