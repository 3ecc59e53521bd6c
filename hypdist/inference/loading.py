"""Opening a run or an export, on any mesh."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal, get_args

import jax
from flax import nnx
from jax.sharding import Mesh

from hypdist.choices import Runtime
from hypdist.data.cache import Cache, digest
from hypdist.data.corpus import stored_names
from hypdist.encoders.custom.code import OwnCode
from hypdist.errors import UsageError
from hypdist.inference.index import files as index_files
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.model.kinds import is_factory
from hypdist.parts import MAX_FEATURES
from hypdist.runs import exports
from hypdist.runs.folder import RunFolder
from hypdist.runs.record import Record
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.peers import count, is_leader, on_leader, require_same
from hypdist.sharding.processes import avoid_cached_programs
from hypdist.terminal import warn

Checkpoint = Literal["latest", "best"] | int


def open_run(
    run_dir: Path | str,
    mesh: Mesh,
    own: OwnCode,
    checkpoint: Checkpoint = "latest",
    factory: str | None = None,
    *,
    exact: bool = False,
) -> Ranker:
    """The ranker of a run or an export. With `exact`, it ignores an export's index.

    A folder holds no code, so a model that was trained with the user's own encoder needs that code again:
    either as `own`, or as `factory`, the "module:function" that builds it.
    """
    folder = RunFolder(run_dir)
    record = folder.read()
    needed = record.spec.model.encoder.arguments  # The fields of `own` that this model requires.
    if factory and not (needed and is_factory(factory)):
        cause = "give it as module:factory" if needed else f"{folder.path} holds its encoder; leave it out"
        raise UsageError(f"encoder {factory} cannot be used: {cause}")
    if factory:
        features = getattr(record.spec.model.encoder, "max_features", MAX_FEATURES)
        own = OwnCode.from_factory(factory, record.spec.model.head.dim, features, record.spec.data.seed)
    if any(getattr(own, name) is None for name in needed) or (own.encoder is not None and not needed):
        given = " and ".join(f"{name}=" for name in needed) or "no encoder"
        or_command = ", or a command with --encoder module:factory" if needed else ""
        raise UsageError(f"open {folder.path} as it was trained: hypdist.load with {given}{or_command}")
    ranker = _open(folder, record, mesh, own, checkpoint)
    if exact or not (folder.is_export and folder.index.exists()):
        return ranker
    if count() > 1:  # An index needs all the classes on one host, and these share them out.
        if is_leader():
            warn(f"several processes score every class, and do not use the index of {folder.path}")
        return ranker
    return dataclasses.replace(ranker, index=index_files.read(folder, ranker.model, ranker.mesh))


def open_head(run_dir: Path | str, mesh: Mesh, checkpoint: Checkpoint) -> Ranker:
    """With an empty encoder. It cannot predict, but needs none of the user's code."""
    folder = RunFolder(run_dir)
    return _open(folder, folder.read(), mesh, OwnCode(nnx.Module()), checkpoint)


def _open(folder: RunFolder, record: Record, mesh: Mesh, own: OwnCode, checkpoint: Checkpoint) -> Ranker:
    avoid_cached_programs()
    exported, mesh = folder.is_export, with_auto_axes(mesh)
    # All processes must have opened the same model.
    labels = digest(stored_names(record.classes.labels))[:12] if count() > 1 else None
    checksum = folder.checksum() if exported else False  # Not None, which is an export with no checksum.
    require_same(record.spec.settings() | {"labels": labels, "checkpoint": checkpoint, "export": checksum})
    if exported and checkpoint != "latest":
        raise UsageError(
            f"checkpoint {checkpoint} has no effect: {folder.path} is an export, with one set of weights. "
            "Export that checkpoint from the run"
        )
    with jax.set_mesh(mesh):
        blueprint = Blueprint(record.new_model, mesh, own.encoder)
        if exported:
            state = exports.read(folder, blueprint)
        else:
            step, state = _restore(folder, blueprint, checkpoint)
            record = dataclasses.replace(record, scores=on_leader(lambda: folder.validation(step)), step=step)
            if record.calibration and record.calibration.step != step:
                record = record.with_other_weights()  # Drops the rule, which held for another step.
    if record.progress and checkpoint == "latest" and is_leader():
        warn(f"{folder.path} has not finished training: its weights are those of {record.progress}")
    return Ranker(blueprint.model(state), record, record.inputs(own.featurize, Cache()), mesh)


def _restore(folder: RunFolder, blueprint: Blueprint, checkpoint: Checkpoint) -> tuple[int, nnx.State]:
    from hypdist.runs import checkpoints  # An export opens without Orbax.

    steps, best = on_leader(lambda: (folder.steps(), checkpoint == "best" and folder.best_step()))
    if not steps and any((folder.path / f"model.{kind}").exists() for kind in get_args(Runtime)):
        raise UsageError(
            f"{folder.path} is an export for another runtime; open its run, or export it without --to"
        )
    if not steps:
        raise UsageError(f"{folder.path} has no checkpoint yet; repeat its train command")
    # `best` is False unless "best" was asked for. So `best or checkpoint` is that step, or the one given.
    step = steps[-1] if checkpoint == "latest" else (best or checkpoint)
    if step not in steps:
        raise UsageError(
            f"{folder.path} has no checkpoint {checkpoint!r}; choose latest, best or one of {steps}"
        )
    try:
        return int(step), checkpoints.restore(folder, int(step), blueprint)
    except checkpoints.DamagedError as error:
        if step not in on_leader(folder.steps):  # A run that is training has replaced it with a newer one.
            return _restore(folder, blueprint, checkpoint)
        others = [other for other in steps if other != step]
        raise UsageError(f"{error}" + (f"; try --checkpoint {others[-1]}" if others else "")) from None
