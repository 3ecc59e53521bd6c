"""Writing named arrays with Orbax, and reading them on any mesh. The trainer and `hypdist.save` share it.

A checkpoint is a flat dictionary from a dotted path to an array. A table's rows are padded to fit the mesh,
and are saved with that padding. It holds no data, so loading cuts or extends it to fit the new mesh.
Beside the arrays are their `notes`: each one's checksum, and each table's length without the padding.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from etils import epath
from orbax.checkpoint import v1 as ocp

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.runs.unmerged import readable
from hypdist.sharding.arrays import Arrays, RowAxes, RowAxis, Shape, inspected, shape_mismatch
from hypdist.sharding.peers import all_gather

_CHUNK = 2**24
"""The least size in bytes that we ask Orbax to cut an array into."""

LARGE = 2**28
"""Bytes: the target size of a data file, and about the most that a save or a load should buffer."""

_SLOWEST_BYTES_A_SECOND = 10**7
"""A save's timeout grows with its size, to allow for storage this slow."""

Shaped = Any
"""Anything with a shape and a dtype: an array of JAX or NumPy, a `ShapeDtypeStruct`, or Orbax's metadata."""


class DamagedError(UsageError):
    """A checkpoint that cannot be read."""


class MismatchError(UsageError):
    """A checkpoint of another model."""


def cause_of(error: BaseException) -> str:
    """A short reason for the user. Orbax and TensorStore raise many types of error, with long messages."""
    out_of_space = re.search(
        "No space left on device|Disk quota exceeded|File too large", f"{error} {error.__cause__}"
    )
    if out_of_space:
        return out_of_space[0]
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:200] or type(error).__name__


def _shard_shape(array: Shaped) -> Shape:
    return array.sharding.shard_shape(array.shape) if hasattr(array, "sharding") else array.shape


def _shard_bytes(array: Shaped) -> int:
    return math.prod(_shard_shape(array)) * array.dtype.itemsize


def chunk_bytes(array: Shaped) -> int:
    """The chunk size to save an array with: the least, from 16 MiB up, that divides a shard's rows evenly.

    The rows are taken to be the shard's longest axis. Orbax only cuts an axis into equal parts, so with a
    prime number of rows, any size below the whole shard's would make it write each row as a chunk. A target
    file size below the chunk size would do the same, so `write_options` raises the target to fit.
    """
    rows = max(_shard_shape(array), default=1)
    size = _shard_bytes(array)
    most_parts = min(size // _CHUNK, rows)
    parts = next((n for n in range(most_parts, 0, -1) if rows % n == 0), 1)
    return max(size // parts, _CHUNK)


def write_options(arrays: Arrays) -> ocp.Context:
    context = ocp.Context()
    size = sum(x.size * x.dtype.itemsize for x in arrays.values())
    context.asynchronous.timeout_secs += size // _SLOWEST_BYTES_A_SECOND
    options = context.array.saving
    options.use_compression = False  # Weights hardly shrink, and compressing holds a second copy.
    options.scoped_storage_options_creator = lambda _, x: options.StorageOptions(
        chunk_byte_size=chunk_bytes(x)
    )
    options.ocdbt_target_data_file_size = max(LARGE, *map(chunk_bytes, arrays.values()))
    return context


def notes(row_axes: RowAxes, checksums: Mapping[str, int]) -> Json:
    """What is stored beside the arrays. An older checkpoint lacks the row axes, or both."""
    return {"checksums": checksums, "row_axes": {name: list(axis) for name, axis in row_axes.items()}}


def write(path: epath.Path, arrays: Arrays, notes: Json, overwrite: bool = False) -> ocp.AsyncResponse:
    """Starts a save, in which each process writes its own shards. The path appears only once it is whole."""
    with write_options(arrays):
        return ocp.save_async(path, arrays, custom_metadata=notes, overwrite=overwrite)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Loads the arrays of `shapes` from a checkpoint, which may hold more."""

    shapes: Mapping[str, Shaped]
    """Each array's shape, dtype and sharding. A NumPy array stands for one that stays on the host."""
    row_axes: RowAxes

    def options(self) -> ocp.Context:
        context = ocp.Context()
        context.array.loading.enable_padding_and_truncation = True
        context.pytree.loading.partial_load = True
        context.memory.read_concurrent_bytes = LARGE + max(map(_shard_bytes, self.shapes.values()))
        # Each process loads as if it were alone, so that Orbax has no barrier. Otherwise a process that meets
        # a damaged shard would leave the others waiting there, and could not tell them.
        here = ocp.multihost.process_index()  # On a TPU pod, this is not `jax.process_index()`.
        context.multiprocessing.primary_host = here
        context.multiprocessing.active_processes = {here}
        return context

    def mismatch(self, saved: Mapping[str, Shaped], notes: Json) -> str | None:
        """Why these arrays cannot be loaded, if so. Ask first: Orbax would silently cut or pad any axis."""
        noted = notes.get("row_axes")
        return shape_mismatch(
            {name: tuple(array.shape) for name, array in saved.items()},
            None if noted is None else {name: RowAxis(*axis) for name, axis in noted.items()},
            {name: array.shape for name, array in self.shapes.items()},
            self.row_axes,
        )

    def verify(self, path: epath.Path, arrays: Arrays, notes: Json) -> None:
        expected = notes.get("checksums", {})
        for name, checksum in inspected(arrays, self.row_axes)[1].items():
            if name in expected and expected[name] != checksum:
                raise DamagedError(f"cannot read {path}: {name} is not what was saved")

    def read(self, path: epath.Path) -> Arrays:
        """Each process reads its own shards. If any fails, all raise."""
        cause = None  # Why this process could not read the checkpoint.
        try:
            with self.options(), readable(path) as source:
                saved = ocp.metadata(source)
                notes = saved.custom_metadata or {}
                mismatch = self.mismatch(saved.metadata, notes)
                arrays = {} if mismatch else ocp.load(source, self.shapes)
        except Exception as error:
            cause = cause_of(error)
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
                raise
        if any(all_gather(cause is not None)):
            raise DamagedError(f"cannot read {path}: {cause or 'another process found it damaged'}")
        if mismatch:
            raise MismatchError(f"{path} {mismatch}")
        self.verify(path, arrays, notes)
        return arrays
