"""One process's work on a job, top to bottom: compile, claim the folder, restore, and run the loop."""

from __future__ import annotations

import contextlib
import dataclasses

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hypdist.data.batches import Dataset, Source, batch_of, batches
from hypdist.data.elements import Elements
from hypdist.data.tokens import Tokenizer
from hypdist.encoders.bag import sharded_bag
from hypdist.encoders.pretrained import PretrainedSpec
from hypdist.errors import DivergedError, UsageError
from hypdist.inference.loading import open_run
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint, frozen_layers
from hypdist.runs import checkpoints
from hypdist.runs.lock import locked, require_shared
from hypdist.sharding.peers import agree, from_each, is_leader, on_leader
from hypdist.sharding.processes import Share, to_devices
from hypdist.terminal import console, warn
from hypdist.training import health, loop, outputs, starting
from hypdist.training.backends import traced_step
from hypdist.training.job import Job
from hypdist.training.programs import Ahead
from hypdist.training.state import training_blueprint
from hypdist.training.transfer import transfer
from hypdist.training.validation import Validation, revisit


def run(job: Job, mesh: Mesh, share: Share) -> Ranker:
    folder, spec, total = job.folder, job.record.spec, job.record.spec.schedule.steps
    with contextlib.ExitStack() as stack:
        ahead = stack.enter_context(Ahead())
        with jax.set_mesh(mesh):
            blueprint = training_blueprint(job.record, mesh, job.own.encoder, job.hooks.optimizer)
            for traced in () if job.saved else blueprint.trace_initial():
                ahead.compile(traced)
        data, valid = job.training_data(), job.validation_data()

        stack.enter_context(jax.set_mesh(mesh))
        if job.parent or spec.model.encoder.freeze_encoder or isinstance(spec.model.encoder, PretrainedSpec):
            ahead.wait()
        state, data, valid = _begin(job, blueprint, data, valid)
        validation = None if valid is None else Validation(job, mesh, valid)
        batch_size = min(spec.data.step_rows, len(data))
        example = batch_of(data, batch_size, share, 0, spec.data.seed), np.zeros(len(share.parts), np.int32)
        # Tracing raises any error of shape before anything is written.
        advance, step, backend, reason = traced_step(job, blueprint, to_devices(mesh, example))
        record = dataclasses.replace(job.record, backend=backend)
        ahead.wait()

        def claim() -> str:
            token = stack.enter_context(locked(folder))
            if not job.saved and folder.latest_step():
                raise UsageError(f"another run has just written {folder.path}; repeat the command")
            return token

        def ranker(state: nnx.State) -> Ranker:
            return Ranker(blueprint.model(state), record, job.inputs, mesh)

        if record.last_step in on_leader(folder.steps):
            with contextlib.suppress(checkpoints.DamagedError):
                finished = ranker(checkpoints.restore(folder, record.last_step, blueprint))
                _say(f"{folder.path} has finished its {record.last_step} steps")
                revisit(job, finished, validation, claim)
                return finished
        require_shared(folder, on_leader(claim))
        from_each(None)
        ahead.compile(step)
        earlier = validation.missing() if validation else {}  # Before the state takes its memory.
        start, restored = checkpoints.restore_newest(folder, blueprint)
        state = restored or state or blueprint.initial()
        on_leader(lambda: folder.write(record, job.repeat))
        _say(f"{f'resuming at step {start}' if start else 'training'}: {_summary(job, data, blueprint)}")
        if reason:
            _say(reason)
        stream = batches(data, batch_size, share, range(start, total), spec.data.seed)
        if valid is not None:
            ahead.compile(ranker(state).trace_evaluation(valid))
        ahead.wait()
        try:
            state = loop.run(job, blueprint, advance, state, range(start, total), stream, validation, earlier)
        except DivergedError as error:
            raise DivergedError(
                f"{error}, so training stopped; {folder.what_is_kept()}. "
                "Repeat the command with a lower --learning-rate"
            ) from None
        if state is None:
            record = dataclasses.replace(record, stopped=on_leader(folder.best_step))
            on_leader(lambda: folder.write(record, job.repeat))
            on_leader(lambda: checkpoints.remove_after(folder, record.last_step))
            state = checkpoints.restore(folder, record.last_step, blueprint)
            _say(f"{spec.schedule.patience} evaluations did not beat step {record.stopped}, so it ends there")
        if is_leader():
            lines = [line for line in folder.comparable() if line["step"] <= record.last_step]
            if finding := health.verdict(record, lines, valid):
                warn(finding)
        _say(f"finished {record.last_step} steps; the run is in {folder.path}")
        return ranker(state)


def _begin(
    job: Job, blueprint: Blueprint, data: Source, valid: Dataset | None
) -> tuple[nnx.State | None, Source, Dataset | None]:
    """A new run's state, unless it is simply drawn; and the rows, encoded if the encoder is frozen."""
    state, encoded, encoder = None, None, job.record.spec.model.encoder
    new = np.ones(len(job.record.classes), bool)
    if job.parent:
        parent = open_run(job.parent, blueprint.mesh, job.own)
        state, summary = transfer(parent, job.parent, job.record, blueprint)
        agree({"what they find in --init-from": summary})
        _say(f"starting from {job.parent}; {summary}")
        new = parent.record.classes.ids(job.record.classes.labels) < 0
        del parent
    if isinstance(encoder, PretrainedSpec) and isinstance(data, Dataset) and not job.saved and new.any():
        state, encoded = starting.start(job, blueprint, data, state, new)
    # A Grain data set that is read as it is needed may be augmented anew in each epoch.
    if not encoder.freeze_encoder or not isinstance(data, Dataset) or isinstance(data.features, Elements):
        return state, data, valid
    state = state or (None if job.saved else blueprint.initial())
    weights = state or _any_checkpoint(job, blueprint)
    data = encoded or outputs.encoded(job, data, blueprint, weights)
    return state, data, None if valid is None else outputs.encoded(job, valid, blueprint, weights)


def _any_checkpoint(job: Job, blueprint: Blueprint) -> nnx.State:
    *later, first = reversed(on_leader(job.folder.steps))
    for step in later:
        with contextlib.suppress(checkpoints.DamagedError):
            return checkpoints.restore(job.folder, step, blueprint)
    return checkpoints.restore(job.folder, first, blueprint)


def _say(text: str) -> None:
    if is_leader():
        console().print(text)


def _summary(job: Job, data: Source, blueprint: Blueprint) -> str:
    record, model = job.record, job.record.spec.model
    unlabelled = getattr(data, "unlabelled", 0)
    frozen = 0 if job.own.encoder is None else frozen_layers(job.own.encoder)
    parts = [
        f"{len(data):,} examples" + (f" ({unlabelled:,} rows without labels left out)" * bool(unlabelled)),
        f"{len(record.classes):,} classes",
        f"{record.num_features:,} features" * bool(record.num_features),
        f"{tokenizer.network['pooling']} pooling of up to {tokenizer.limit} tokens"
        if isinstance(tokenizer := record.featurizer, Tokenizer)
        else "",
        "frozen encoder" * model.encoder.freeze_encoder,
        "row-sparse embedding" * (sharded_bag(blueprint.model(blueprint.shapes).encoder) is not None),
        f"{frozen} of the encoder's layers left in evaluation mode" * bool(frozen),
        f"{model.names['head']} head, dim {model.head.dim}, batch {record.spec.data.batch_size}",
        f"mesh {'x'.join(map(str, blueprint.mesh.axis_sizes))}",
    ]
    hint = "\nevery step scores all classes; --negatives 8192 would score a sample, far faster"
    slow = len(record.classes) > 100_000 and not model.loss.sampled_classes
    return ", ".join(filter(None, parts)) + hint * slow
