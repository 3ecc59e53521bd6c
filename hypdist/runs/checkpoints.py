"""A run's checkpoints: saving them in the background, choosing which to keep, and finding one to resume."""

from __future__ import annotations

import re

import jax
from etils import epath
from flax import nnx
from orbax.checkpoint import v1 as ocp

from hypdist.errors import DivergedError, UsageError
from hypdist.model.blueprint import SAME_MODEL, Blueprint
from hypdist.runs import storage
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import make_folder, names_in, remove
from hypdist.runs.storage import DamagedError
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.peers import is_leader, on_leader
from hypdist.terminal import warn

policies = ocp.training.preservation_policies


def _path(folder: RunFolder, step: int) -> epath.Path:
    path = folder.checkpoints / str(step)
    return path.resolve() if folder.local else path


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
        notes = storage.notes(self._blueprint.row_axes, checksums)
        try:
            self._pending = step, storage.write(_path(self._folder, step), arrays, notes)
        except Exception as error:
            raise self._failed(step, error) from error
        if jax.default_backend() == "cpu" and sum(array.nbytes for array in arrays.values()) > storage.LARGE:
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
            f"cannot save step {step} in {self._folder.path}: {storage.cause_of(error)}; "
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
    try:
        arrays = storage.Reader(blueprint.array_shapes(), blueprint.row_axes).read(_path(folder, step))
    except storage.MismatchError as error:
        if step not in folder.steps():  # It is being removed, which is why it seems to lack arrays.
            raise DamagedError(str(error)) from None
        raise UsageError(f"{error}; {SAME_MODEL}") from None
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
