"""Asynchronous Orbax checkpoints that open on any mesh.

A checkpoint is a flat dictionary from a variable's dotted path to its array. A table's rows are padded to fit
the mesh, and are saved with that padding. The padding holds no data, so loading cuts or extends it to fit the
new mesh.
"""

from __future__ import annotations

import math
import re

import jax
from etils import epath
from flax import nnx
from orbax.checkpoint import v1 as ocp

from hypdist.errors import DivergedError, UsageError
from hypdist.model.blueprint import Arrays, Blueprint, arrays_of
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import make_folder, names_in, remove
from hypdist.runs.unmerged import readable
from hypdist.sharding.peers import all_gather, is_leader, on_leader
from hypdist.terminal import warn

policies = ocp.training.preservation_policies

_CHUNK = 2**24
"""The least size in bytes that we ask Orbax to cut an array into."""

_LARGE = 2**28
"""Bytes: the target size of a data file, and about the most that a save or a load should buffer."""

_SLOWEST_BYTES_A_SECOND = 10**7
"""A save's timeout grows with its size, to allow for storage this slow."""


class DamagedError(UsageError):
    """A checkpoint that cannot be read."""


def _cause(error: BaseException) -> str:
    """A short reason for the user. Orbax and TensorStore raise many types of error, with long messages."""
    out_of_space = re.search(
        "No space left on device|Disk quota exceeded|File too large", f"{error} {error.__cause__}"
    )
    if out_of_space:
        return out_of_space[0]
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:200] or type(error).__name__


def _path(folder: RunFolder, step: int) -> epath.Path:
    path = folder.checkpoints / str(step)
    return path.resolve() if folder.local else path


def _shard_bytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def chunk_bytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    """The chunk size to save an array with: the least, from 16 MiB up, that divides a shard's rows evenly.

    The rows are taken to be the shard's longest axis. Orbax only cuts an axis into equal parts, so with a
    prime number of rows, any size below the whole shard's would make it write each row as a chunk. A target
    file size below the chunk size would do the same, so `_saving` raises the target to fit.
    """
    rows = max(array.sharding.shard_shape(array.shape), default=1)
    size = _shard_bytes(array)
    most_parts = min(size // _CHUNK, rows)
    parts = next((n for n in range(most_parts, 0, -1) if rows % n == 0), 1)
    return max(size // parts, _CHUNK)


def _saving(arrays: Arrays) -> ocp.Context:
    context = ocp.Context()
    size = sum(x.size * x.dtype.itemsize for x in arrays.values())
    context.asynchronous.timeout_secs += size // _SLOWEST_BYTES_A_SECOND
    options = context.array.saving
    options.use_compression = False  # Weights hardly shrink, and compressing holds a second copy.
    options.scoped_storage_options_creator = lambda _, x: options.StorageOptions(
        chunk_byte_size=chunk_bytes(x)
    )
    options.ocdbt_target_data_file_size = max(_LARGE, *map(chunk_bytes, arrays.values()))
    return context


class Saver:
    """Saves checkpoints in the background, and keeps the newest `keep` and the best by `RunFolder.scores`.

    The others are deleted only once a newer one is whole. Orbax's `Checkpointer` is not used, as it keeps a
    step's metrics inside the checkpoint, and ours are measured after it is saved.
    """

    def __init__(self, folder: RunFolder, blueprint: Blueprint, keep: int) -> None:
        self._folder, self._blueprint = folder, blueprint
        self._policy = policies.AnyPreservationPolicy(
            [
                policies.LatestN(keep),
                policies.BestN(get_metric_fn=float, n=1, keep_checkpoints_without_metrics=False),
            ]
        )
        self._pending: tuple[int, ocp.AsyncResponse] | None = None
        on_leader(self._remove_unfinished)

    def save(self, step: int, state: nnx.State) -> None:
        arrays = arrays_of(state)
        finite, checksums = self._blueprint.inspect(arrays)
        self.wait()
        if not finite:
            raise DivergedError(f"a weight is not finite after step {step}")
        self._folder.require_claim()
        try:
            path = _path(self._folder, step)
            with _saving(arrays):
                self._pending = step, ocp.save_async(path, arrays, custom_metadata={"checksums": checksums})
        except Exception as error:
            raise self._failed(step, error) from error
        if jax.default_backend() == "cpu" and sum(array.nbytes for array in arrays.values()) > _LARGE:
            self.wait()  # Orbax reads a CPU's arrays in place, so the next step would have to copy them.

    def wait(self) -> None:
        if self._pending is not None:
            (step, response), self._pending = self._pending, None
            try:
                response.result()
            except Exception as error:
                raise self._failed(step, error) from error
            if is_leader():
                self._remove_old()

    def _failed(self, step: int, error: Exception) -> UsageError:
        return UsageError(
            f"cannot save step {step} in {self._folder.path}: {_cause(error)}; "
            f"{self._folder.what_is_kept()}. Once that is put right, repeat the command"
        )

    def _remove_old(self) -> None:
        folder, scores = self._folder, self._folder.scores()
        found = [
            ocp.training.CheckpointMetadata(
                step, path=_path(folder, step), metadata=None, metrics=scores.get(step)
            )
            for step in folder.steps()
        ]
        kept = self._policy.should_preserve(found, context=policies.PreservationContext())
        with folder.writing():
            for checkpoint, keep in zip(found, kept, strict=True):
                if not keep:
                    remove(_retire(folder, checkpoint.step))

    def _remove_unfinished(self) -> None:
        """Deletes what a killed save or removal left: `120.*tmp*`, or a bucket's `120` without its marker."""
        with self._folder.writing():
            make_folder(self._folder.checkpoints)
            whole = set(map(str, self._folder.steps()))
            for name in names_in(self._folder.checkpoints):
                if name not in whole and re.fullmatch(r"\d+(\..*tmp.*)?", name):
                    remove(self._folder.checkpoints / name)


def remove_after(folder: RunFolder, step: int) -> None:
    with folder.writing():
        for later in folder.steps():
            if later > step:
                remove(_retire(folder, later))


def _retire(folder: RunFolder, step: int) -> epath.Path:
    """Atomically makes a checkpoint stop counting as whole, and returns the path that is left to delete.

    On a disk it is renamed. A bucket cannot rename atomically, so there it loses Orbax's commit marker.
    """
    if folder.local:
        return _rename(folder, step, "tmp")
    (_path(folder, step) / "commit_success.txt").unlink()
    return _path(folder, step)


def _rename(folder: RunFolder, step: int, suffix: str) -> epath.Path:
    path = _path(folder, step)
    remove(target := path.with_name(f"{step}.{suffix}"))
    return path.rename(target)


def restore(folder: RunFolder, step: int, blueprint: Blueprint) -> nnx.State:
    """The saved values of the blueprint's variables, which may be only some of those saved."""
    path = _path(folder, step)
    shapes = blueprint.array_shapes()
    cause = None  # Why this process could not read the checkpoint.
    context = ocp.Context()
    context.array.loading.enable_padding_and_truncation = True
    context.pytree.loading.partial_load = True
    context.memory.read_concurrent_bytes = _LARGE + max(map(_shard_bytes, shapes.values()))
    # Each process loads as if it were alone, so that Orbax has no barrier. Otherwise a process that meets a
    # damaged shard would leave the others waiting there, and could not tell them.
    here = ocp.multihost.process_index()  # On a TPU pod, this is not `jax.process_index()`.
    context.multiprocessing.primary_host = here
    context.multiprocessing.active_processes = {here}
    try:
        with context, readable(path) as source:
            saved = ocp.metadata(source)
            # Check the shapes first, as Orbax would silently cut or pad any axis, and not only the rows.
            mismatch = blueprint.mismatch({name: tuple(x.shape) for name, x in saved.metadata.items()})
            arrays = {} if mismatch else ocp.load(source, shapes)
    except Exception as error:
        cause = _cause(error)
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
            raise
    if any(all_gather(cause is not None)):
        raise DamagedError(f"cannot read {path}: {cause or 'another process found it damaged'}")
    if mismatch:
        if step not in folder.steps():  # It is being removed, which is why it seems to lack arrays.
            raise DamagedError(f"{path} {mismatch}")
        raise UsageError(f"{path} {mismatch}")
    expected = (saved.custom_metadata or {}).get("checksums", {})
    _, checksums = blueprint.inspect(arrays)
    for name, checksum in checksums.items():
        if name in expected and expected[name] != checksum:
            raise DamagedError(f"cannot read {path}: {name} is not what was saved")
    return blueprint.state_of(arrays)


def restore_newest(folder: RunFolder, blueprint: Blueprint) -> tuple[int, nnx.State | None]:
    """The step and state of the newest checkpoint that can be read, or (0, None) if none was saved.

    Damaged checkpoints after it are renamed to `STEP.damaged`. If all are damaged, it raises.
    """
    steps, damaged = on_leader(folder.steps), {}
    for step in reversed(steps):
        try:
            state = restore(folder, step, blueprint)
        except DamagedError as error:
            damaged[step] = str(error)
            continue
        if is_leader():
            for later, message in damaged.items():
                warn(f"{message}; it is set aside, and the run goes on from step {step}")
                with folder.writing():
                    _rename(folder, later, "damaged")
        return step, state
    if damaged:
        raise DamagedError(f"{damaged[steps[-1]]}, and no older checkpoint is whole; choose another --out")
    return 0, None
