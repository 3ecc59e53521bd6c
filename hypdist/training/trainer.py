"""The trainer, top to bottom."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import batch_of, batches
from hypdist.data.rows import Label
from hypdist.errors import DivergedError, UsageError
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.processes import Share, from_each, is_leader, on_leader, to_devices
from hypdist.terminal import console
from hypdist.training import checkpoints, loop
from hypdist.training.backends import traced_step
from hypdist.training.config import Config
from hypdist.training.inference import Classifier, load
from hypdist.training.inputs import Featurize
from hypdist.training.lock import locked
from hypdist.training.preparation import Prepared, prepare
from hypdist.training.programs import Ahead
from hypdist.training.record import Record
from hypdist.training.run_folder import RunFolder
from hypdist.training.state import Blueprint
from hypdist.training.transfer import transfer


def train(
    config: Config,
    *,
    encoder: nnx.Module | None = None,
    featurize: Featurize | None = None,
    classes: int | Sequence[Label] | None = None,
) -> Classifier:
    """Trains a classifier into the folder `config.out`, or resumes the run that is there.

    Args:
        config: the data, the model and the schedule.
        encoder: any nnx module that maps a batch of features to (batch, config.dim). A copy of it is
            trained. The default sums feature embeddings.
        featurize: maps a list of texts to the encoder's input, a pytree of arrays with a row for each
            text. The default gives (ids, weights), each (batch, width), with ids below `config.max_features`.
        classes: the labels of a Grain data set, or their count if they are 0, 1, 2… It spares the pass
            over the data that would find them.

    Raises:
        ValueError: for bad input, before the folder is touched; or if the folder cannot be written.
        FloatingPointError: if the loss or a weight stops being finite. The last good checkpoint stays.
        KeyboardInterrupt, SystemExit: on Ctrl-C and SIGTERM, once the run is saved.
    """
    config.check()
    if featurize is not None and encoder is None:
        raise UsageError("featurize needs an encoder that takes its features; pass encoder= too")
    mesh = with_auto_axes(config.make_mesh())
    folder, share = RunFolder(config.out), Share.on(mesh)
    from_each(0)  # Connects the processes now, as preparing may take one of them far longer than another.
    saved = folder.saved()

    with contextlib.ExitStack() as stack:
        ahead, blueprints = stack.enter_context(Ahead()), []

        def design(record: Record) -> None:
            with jax.set_mesh(mesh):
                blueprints.append(Blueprint(record, mesh, encoder, training=True))
                for traced in () if saved else blueprints[0].trace_initial():
                    ahead.compile(traced)

        prepared = prepare(config, saved, encoder is not None, featurize, classes, design)
        _require_same_run_everywhere(prepared)
        (record, inputs, data, valid), (blueprint,) = prepared, blueprints
        stack.enter_context(jax.set_mesh(mesh))
        batch_size = min(record.config.batch_size, len(data))
        example = batch_of(data, batch_size, share, 0, config.seed), np.zeros(len(share.parts), np.int32)
        # Tracing raises any error of shape before anything is written.
        advance, step, backend, reason = traced_step(blueprint, to_devices(mesh, example), saved)
        record = dataclasses.replace(record, backend=backend)
        ahead.wait()
        state = None
        if config.init_from and not saved:
            parent = load(config.init_from, mesh=mesh, encoder=encoder, featurize=featurize)
            state, summary = transfer(parent, blueprint)
            _say(f"starting from {config.init_from}; {summary}")
            del parent

        def claim() -> None:
            stack.enter_context(locked(folder))
            if not saved and folder.latest_step():
                raise UsageError(f"another run has just written {folder.path}; repeat the command")

        def classifier(state: nnx.State) -> Classifier:
            return Classifier(blueprint.model(state), record, inputs, mesh)

        finished = on_leader(folder.latest_step) == record.total_steps
        if finished:  # Then the folder is only read, and may be read-only.
            with contextlib.suppress(checkpoints.DamagedError):
                state = checkpoints.restore(folder, record.total_steps, blueprint)
                _say(f"{folder.path} has finished its {record.total_steps} steps")
                return classifier(state)
        on_leader(claim)
        ahead.compile(step)
        start, restored = checkpoints.restore_newest(folder, blueprint)
        state = restored or state or blueprint.initial()
        on_leader(lambda: folder.write(record))
        _say(f"{f'resuming at step {start}' if start else 'training'}: {_summary(prepared, mesh.axis_sizes)}")
        if reason:
            _say(reason)
        stream = batches(data, batch_size, share, range(start, record.total_steps), config.seed)
        evaluate = None if valid is None else lambda state: classifier(state)._evaluate([valid])
        if valid is not None:
            ahead.compile(classifier(state)._trace_evaluation(valid))
        ahead.wait()
        try:
            state = loop.run(folder, blueprint, advance, state, start, stream, evaluate)
        except DivergedError as error:
            raise DivergedError(
                f"{error}, so training stopped; {folder.what_is_kept()}. "
                "Repeat the command with a lower --learning-rate"
            ) from None
        _say(f"finished {record.total_steps} steps; the run is in {folder.path}")
        return classifier(state)


def _say(text: str) -> None:
    if is_leader():
        console().print(text)


def _require_same_run_everywhere(prepared: Prepared) -> None:
    sizes = len(prepared.train), len(prepared.valid or ())
    facts = from_each(np.array([int(prepared.record.digest()[:7], 16), *sizes], np.int32))
    if (facts != facts[0]).any():
        raise UsageError(
            "the processes have different data or settings; give each the same files and options"
        )


def _summary(prepared: Prepared, mesh: Sequence[int]) -> str:
    record, config = prepared.record, prepared.record.config
    unlabelled = getattr(prepared.train, "unlabelled", 0)
    parts = [
        f"{len(prepared.train):,} examples"
        + (f" ({unlabelled:,} rows without labels left out)" * bool(unlabelled)),
        f"{len(record.classes):,} classes",
        f"{record.num_features:,} features" * bool(record.num_features),
        "row-sparse embedding" * record.sparse_embedding,
        f"{config.head} head, dim {config.dim}, batch {config.batch_size}",
        f"mesh {'x'.join(map(str, mesh))}",
    ]
    hint = "\nevery step scores all classes; --negatives 8192 would score a sample, far faster"
    return ", ".join(filter(None, parts)) + hint * (len(record.classes) > 100_000 and not config.negatives)
