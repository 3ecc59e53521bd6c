"""One process's work on a job, top to bottom: prepare, initialise, trace the step, and loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hypdist.data.batches import Batch, Dataset, Source, batch_of, batches
from hypdist.data.cache import Cache
from hypdist.errors import DivergedError, UsageError
from hypdist.inference import calibrating
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.model.scores import Calibration
from hypdist.runs import checkpoints
from hypdist.runs.lock import locked, require_shared
from hypdist.runs.logs import Logs
from hypdist.sharding.peers import all_gather, is_leader, on_leader
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.terminal import warn
from hypdist.training import health
from hypdist.training.backends import traced_step
from hypdist.training.calibration import Calibrator, phases
from hypdist.training.class_texts import Refresher
from hypdist.training.initialise import initialise
from hypdist.training.job import Job
from hypdist.training.loop import Loop
from hypdist.training.messages import about_scores, say, summary
from hypdist.training.programs import Ahead
from hypdist.training.rehearsal import Rehearsal
from hypdist.training.state import training_blueprint
from hypdist.training.validation import Validation, revisit


def run(job: Job, mesh: Mesh, share: BatchShare) -> Ranker:
    """Starts or resumes the job's run, trains it to its end, and returns the trained model."""
    spec = job.record.spec
    with contextlib.ExitStack() as stack:
        ahead = stack.enter_context(Ahead())
        with jax.set_mesh(mesh):
            blueprint = training_blueprint(job.record, mesh, job.own.encoder, job.hooks.optimizer)
            if not job.saved:  # The weights' initialisers compile while the features are made.
                for traced in blueprint.trace_initial():
                    ahead.compile(traced)
        sources = job.sources()

        stack.enter_context(jax.set_mesh(mesh))
        first_state, data, valid, refresher, calibrator = initialise(job, blueprint, sources, ahead.wait)
        rehearsal = Rehearsal.of(job.record, sources.data)
        del sources
        validation = None if valid is None else Validation(job, mesh, valid)
        batch_size = min(spec.data.step_rows, len(data))
        no_signals = np.zeros(len(share.parts), np.int32)
        example = (batch_of(data, batch_size, share, 0, spec.data.seed), no_signals)
        # Tracing raises any error of shape before anything is written.
        step = traced_step(job, blueprint, to_devices(mesh, example), ahead.wait, rehearsal)
        job = dataclasses.replace(job, record=dataclasses.replace(job.record, backend=step.backend))
        ahead.wait()

        claim = functools.partial(_claim, job, stack)
        if finished := _finished(job, blueprint):
            say(f"{job.folder.path} has finished its {job.record.last_step} steps")
            revisit(job, finished, validation, claim)
            return _with_scores(job, finished)
        require_shared(job.folder, on_leader(claim))
        all_gather(None)  # A barrier: no process goes on before all have seen the lock.

        ahead.compile(step.traced)
        # Scoring loads old checkpoints, so it comes before the training state takes up the memory.
        earlier_scores = validation.missing() if validation else {}
        if valid is not None:
            ahead.compile(_ranker(job, blueprint, blueprint.shapes).trace_ranking(valid))
        if (aside := calibrator.aside()) is not None and not job.saved:
            depth = calibrating.depth(job.record.classes.several_a_row)
            ahead.compile(_ranker(job, blueprint, blueprint.shapes).trace_ranking(aside, depth))
        start, restored = checkpoints.restore_newest(job.folder, blueprint)
        state = calibrator.begin(restored or first_state(), start)
        loop = Loop(job, blueprint, step.advance, state, start, validation, refresher, calibrator)
        on_leader(lambda: job.folder.write(job.record, job.repeat))
        if not job.saved:
            on_leader(lambda: job.folder.write_calibration(job.record.calibration))
        say(f"{f'resuming at step {start}' if start else 'training'}: {summary(job, data, blueprint)}")
        if step.reason:
            say(step.reason)
        stream = _batches(job, data, batch_size, share, start)
        stack.callback(stream.close)
        ahead.wait()

        try:
            with loop:
                completed = loop.run(stream, earlier_scores)
        except DivergedError as error:
            advice = "Repeat the command with a lower --learning-rate"
            raise DivergedError(
                f"{error}, so training stopped; {job.folder.what_is_kept()}. {advice}"
            ) from None
        state = loop.state
        if not completed:
            del loop, state  # The best checkpoint needs their memory.
            job, state = _back_to_the_best(job, blueprint, refresher, validation, calibrator)
        _say_how_it_went(job, valid)
        return _with_scores(job, _ranker(job, blueprint, state))


def _batches(job: Job, data: Source, size: int, share: BatchShare, start: int) -> Generator[Batch]:
    """From this step to the last."""
    spec, logging = job.record.spec, job.logging
    for source, steps in phases(spec.data, data, range(start, spec.schedule.steps)):
        yield from batches(source, size, share, steps, spec.data.seed, logging.workers, logging.cache)


def _claim(job: Job, stack: contextlib.ExitStack) -> str:
    """Keeps other runs out of the folder until `stack` closes. Gives the lock's token."""
    token = stack.enter_context(locked(job.folder))
    if not job.saved and job.folder.latest_step():
        raise UsageError(f"another run has just written {job.folder.path}; repeat the command")
    return token


def _ranker(job: Job, blueprint: Blueprint, state: nnx.State) -> Ranker:
    return Ranker(
        blueprint.model(state),
        job.record,
        job.record.inputs(job.own.featurize, Cache(job.logging.cache)),
        blueprint.mesh,
    )


def _with_scores(job: Job, ranker: Ranker) -> Ranker:
    """The ranker, with the last step's validation scores and the calibration from the run's folder.

    A calibration that was fitted at another step loses its decision rule.
    """
    step = job.record.last_step
    scores = on_leader(lambda: job.folder.validation(step))

    def calibration_as_json() -> dict[str, Any] | None:
        found = job.folder.calibration()
        return dataclasses.asdict(found) if found else None

    stored = on_leader(calibration_as_json)
    calibration = Calibration.from_json(stored) if stored else None
    record = dataclasses.replace(job.record, scores=scores, step=step, calibration=calibration)
    if not stored or stored["step"] != step:
        record = record.with_other_weights()
    return dataclasses.replace(ranker, record=record)


def _finished(job: Job, blueprint: Blueprint) -> Ranker | None:
    """The run in the folder, if it has a sound checkpoint of its last step."""
    if job.record.last_step in on_leader(job.folder.steps):
        with contextlib.suppress(checkpoints.DamagedError):
            return _ranker(job, blueprint, checkpoints.restore(job.folder, job.record.last_step, blueprint))
    return None


def _back_to_the_best(
    job: Job,
    blueprint: Blueprint,
    refresher: Refresher | None,
    validation: Validation | None,
    calibrator: Calibrator,
) -> tuple[Job, nnx.State]:
    """After early stopping, makes the best checkpoint the run's last. Gives the updated job and the state."""
    folder, best = job.folder, on_leader(job.folder.best_step)
    say(f"{job.record.spec.schedule.patience} evaluations did not beat step {best}, so it ends there")
    last, state = best, checkpoints.restore(folder, best, blueprint)
    if refresher and validation:
        # `refresher.finish` changes the weights, so they are validated and saved as one more step.
        on_leader(lambda: checkpoints.remove_after(folder, best))
        last, state = best + 1, calibrator.before_saving(refresher.finish(state))
        scores = validation(blueprint.model(state))
        if is_leader():
            with Logs(folder, best, last, job.hooks.callbacks) as logs:
                logs.validation(last, scores, validation.rows)
        saver = checkpoints.Saver(folder, blueprint, job.logging.keep_checkpoints)
        saver.save(last, state)
        saver.wait()
    # Calibrate first: once the record says `stopped`, repeating the command would not get here again.
    calibrator.finish(state, last)
    job = dataclasses.replace(job, record=dataclasses.replace(job.record, stopped=last))
    on_leader(lambda: folder.write(job.record, job.repeat))
    on_leader(lambda: checkpoints.remove_after(folder, last))
    return job, state


def _say_how_it_went(job: Job, valid: Dataset | None) -> None:
    record = job.record
    if is_leader():
        lines = [line for line in job.folder.comparable() if line["step"] <= record.last_step]
        if finding := health.finding(record, lines, valid):
            warn(finding)
        say(about_scores(job, job.folder.calibration()))
    say(f"finished {record.last_step} steps; the run is in {job.folder.path}")
