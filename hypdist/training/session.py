"""One process's work on a job, top to bottom: compile, claim the folder, restore, and run the loop."""

from __future__ import annotations

import contextlib
import dataclasses

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hypdist.data.batches import Source, batch_of, batches
from hypdist.data.pictures import Pictures
from hypdist.data.tokens import Tokenizer
from hypdist.encoders.bag import sharded_bag
from hypdist.errors import DivergedError, UsageError
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint, frozen_layers
from hypdist.runs import checkpoints
from hypdist.runs.lock import locked, require_shared
from hypdist.sharding.peers import from_each, is_leader, on_leader
from hypdist.sharding.processes import Share, to_devices
from hypdist.terminal import warn
from hypdist.training import health, loop
from hypdist.training.backends import traced_step
from hypdist.training.beginning import begin, say
from hypdist.training.job import Job
from hypdist.training.programs import Ahead
from hypdist.training.state import training_blueprint
from hypdist.training.validation import Validation, revisit


def run(job: Job, mesh: Mesh, share: Share) -> Ranker:
    folder, spec, total = job.folder, job.record.spec, job.record.spec.schedule.steps
    with contextlib.ExitStack() as stack:
        ahead = stack.enter_context(Ahead())
        with jax.set_mesh(mesh):
            blueprint = training_blueprint(job.record, mesh, job.own.encoder, job.hooks.optimizer)
            for traced in () if job.saved else blueprint.trace_initial():
                ahead.compile(traced)
        data, others = job.training_data(), (job.validation_data(), job.class_texts())

        stack.enter_context(jax.set_mesh(mesh))
        first_state, data, valid, refresher = begin(job, blueprint, data, *others, ahead.wait)
        validation = None if valid is None else Validation(job, mesh, valid)
        batch_size = min(spec.data.step_rows, len(data))
        example = batch_of(data, batch_size, share, 0, spec.data.seed), np.zeros(len(share.parts), np.int32)
        # Tracing raises any error of shape before anything is written.
        advance, step, backend, reason = traced_step(job, blueprint, to_devices(mesh, example), ahead.wait)
        record = dataclasses.replace(job.record, backend=backend)
        ahead.wait()

        def claim() -> str:
            token = stack.enter_context(locked(folder))
            if not job.saved and folder.latest_step():
                raise UsageError(f"another run has just written {folder.path}; repeat the command")
            return token

        def ranker(state: nnx.State) -> Ranker:
            return Ranker(blueprint.model(state), record, job.inputs, mesh)

        def scored(done: Ranker) -> Ranker:
            scores = on_leader(lambda: folder.validation(record.last_step))
            return dataclasses.replace(done, record=dataclasses.replace(record, scores=scores))

        if record.last_step in on_leader(folder.steps):
            with contextlib.suppress(checkpoints.DamagedError):
                finished = ranker(checkpoints.restore(folder, record.last_step, blueprint))
                say(f"{folder.path} has finished its {record.last_step} steps")
                revisit(job, finished, validation, claim)
                return scored(finished)
        require_shared(folder, on_leader(claim))
        from_each(None)
        ahead.compile(step)
        earlier = validation.missing() if validation else {}  # Before the state takes its memory.
        if valid is not None:
            ahead.compile(ranker(blueprint.shapes).trace_evaluation(valid))
        if not job.saved:  # Restoring compiles it at once.
            ahead.compile(blueprint.trace_inspection())
        start, restored = checkpoints.restore_newest(folder, blueprint)
        first = restored or first_state()
        on_leader(lambda: folder.write(record, job.repeat))
        say(f"{f'resuming at step {start}' if start else 'training'}: {_summary(job, data, blueprint)}")
        if reason:
            say(reason)
        stream = batches(data, batch_size, share, range(start, total), spec.data.seed, job.books.workers)
        stack.callback(stream.close)
        ahead.wait()
        try:
            state = loop.run(
                job, blueprint, advance, first, range(start, total), stream, validation, earlier, refresher
            )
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
            say(f"{spec.schedule.patience} evaluations did not beat step {record.stopped}, so it ends there")
        if is_leader():
            lines = [line for line in folder.comparable() if line["step"] <= record.last_step]
            if finding := health.verdict(record, lines, valid):
                warn(finding)
        say(f"finished {record.last_step} steps; the run is in {folder.path}")
        return scored(ranker(state))


def _summary(job: Job, data: Source, blueprint: Blueprint) -> str:
    record, model = job.record, job.record.spec.model
    unlabelled = len(job.rows.content) - len(data) or getattr(data, "unlabelled", 0)
    classes = record.classes
    frozen = 0 if job.own.encoder is None else frozen_layers(job.own.encoder)
    parts = [
        f"{len(data):,} examples" + (f" ({unlabelled:,} rows without labels left out)" * bool(unlabelled)),
        f"{len(classes):,} classes"
        + f" ({np.sum(~classes.has_text):,} without a text, {len(classes.untrained):,} with only a text)"
        * bool(classes.texts),
        "each row's own class left out" * record.spec.data.exclude_own_class,
        f"{record.num_features:,} features" * bool(record.num_features),
        f"{tokenizer.network['pooling']} pooling of up to {tokenizer.limit} tokens"
        if isinstance(tokenizer := record.featurizer, Tokenizer)
        else "",
        f"images of {pictures.size} × {pictures.size}"
        if isinstance(pictures := record.featurizer, Pictures)
        else "",
        f"margin {getattr(model.loss, 'margin', 0):g}" * bool(getattr(model.loss, "margin", 0)),
        "frozen encoder" * model.encoder.freeze_encoder,
        "row-sparse embedding" * (sharded_bag(blueprint.model(blueprint.shapes).encoder) is not None),
        f"{frozen} of the encoder's layers left in evaluation mode" * bool(frozen),
        f"{model.names['head']} head, dim {model.head.dim}, batch {record.spec.data.batch_size}",
        f"mesh {'x'.join(map(str, blueprint.mesh.axis_sizes))}",
    ]
    hint = "\nevery step scores all classes; --negatives 8192 would score a sample, far faster"
    slow = len(record.classes) > 100_000 and not model.loss.sampled_classes
    return ", ".join(filter(None, parts)) + hint * slow
