"""The steps of a run, with their logs and checkpoints."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import Batch
from hypdist.errors import DivergedError, UsageError
from hypdist.model.blueprint import Blueprint
from hypdist.runs.checkpoints import Saver
from hypdist.runs.logs import Logs
from hypdist.runs.places import staged
from hypdist.sharding.peers import is_leader, on_leader
from hypdist.sharding.processes import Share, to_devices
from hypdist.terminal import console, warn
from hypdist.training import health, signals
from hypdist.training.class_texts import Refresher
from hypdist.training.job import Job
from hypdist.training.step import Report
from hypdist.training.validation import Scores, Validation


def run(
    job: Job,
    blueprint: Blueprint,
    advance: Callable[..., tuple[nnx.State, Report]],
    state: nnx.State,
    steps: range,
    stream: Iterator[Batch],
    validation: Validation | None,
    earlier: dict[int, Scores],
    refresher: Refresher | None,
) -> nnx.State | None:
    """Takes these steps, counted from 0, after logging the `earlier` scores. None if patience runs out."""
    folder, books, patience, collapsed = job.folder, job.books, job.record.spec.schedule.patience, False
    sampled = job.record.spec.model.loss.sampled_classes
    dear_rows = job.rows.statistics.kind in ("image", None)
    start, total, mesh = steps.start, steps.stop, blueprint.mesh
    saver, window = Saver(folder, blueprint, books.keep_checkpoints), Window()
    previous, profiled, devices = None, books.profiled, len(Share.on(mesh).parts)
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(signals.deferred())
        logs = stack.enter_context(Logs(folder, start, total, job.hooks.callbacks)) if is_leader() else None
        profiler = stack.enter_context(contextlib.ExitStack())
        stack.callback(saver.wait)

        def validate(step: int, state: nnx.State) -> None:
            if validation:
                scores = validation(blueprint.model(state))
                if logs:
                    logs.validation(step, scores, validation.rows)

        for step, scores in earlier.items():
            if logs and validation and step <= start:
                logs.validation(step, scores, validation.rows)

        def arriving() -> Iterator[Batch]:
            """An image that turns out to be damaged costs no training, where one process can save alone."""
            try:
                yield from window.timed(stream)
            except UsageError as error:
                saver.wait()
                if jax.process_count() == 1 and step > folder.latest_step():
                    saver.save(step, state)
                    saver.wait()
                raise UsageError(
                    f"{error}; {folder.what_is_kept()}. Mend that, and repeat the command"
                ) from None

        window.restart()
        step = start
        for step, batch in enumerate(arriving(), start + 1):
            if step in profiled and step == max(profiled.start, start + 1):
                traces = folder.events if folder.local else profiler.enter_context(staged(folder.events))
                profiler.enter_context(jax.profiler.trace(str(traces)))
            flags = np.full(devices, max(caught, default=0), np.int32)
            state, report = advance(state, *to_devices(mesh, (batch, flags)))
            # Waiting for the step before keeps the devices one step ahead; more would only queue.
            stop, previous = 0 if previous is None else int(previous.signal), report
            if jax.process_count() == 1:
                stop = max(caught, default=0)
            window.reports.append(report)
            if step + 1 == profiled.stop:
                jax.block_until_ready(report)
                profiler.close()
            due = stop or step % books.checkpoint_every == 0 or step == total
            if not due and step % books.log_every:
                continue
            metrics = window.metrics(step)
            if logs:
                logs.training(step, metrics)
                if dear_rows and metrics["data_wait"] > 0.3 and step >= start + 100:
                    warn("the devices often wait for their batches; more --workers would make them sooner")
                if not collapsed and (collapsed := window.spread() < health.COLLAPSED):
                    warn(health.collapse(job.record, step))
            if refresher and step == total:
                state = refresher.finish(state)
            elif refresher and sampled and step % books.checkpoint_every == 0:
                # A sampled step encodes all that it scores, so training is the same.
                state = refresher(state)
            if step == total:  # A finished run is never opened again, so its last scores come first.
                validate(step, state)
            if due:
                if logs:
                    logs.publish()
                saver.save(step, state)
            if stop and step < total:
                saver.wait()
                if logs:
                    console().print(f"saved step {step} and stopped; repeat the command to go on")
                raise signals.ending(stop)
            if due and step < total:
                validate(step, state)
                if patience and validation and on_leader(logs.since_best if logs else int) >= patience:
                    return None
            window.restart()
    return state


class Window:
    """The steps since the last line of the log."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.reports: list[Report] = []
        self._since, self._waited = time.perf_counter(), 0.0

    def timed(self, stream: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for item in stream:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def spread(self) -> float:
        return max(float(report.spread) for report in self.reports)

    def metrics(self, step: int) -> dict[str, float]:
        columns = np.array(jax.device_get(self.reports), np.float64).T
        steps = dict(zip(Report._fields, columns, strict=True))
        if not (finite := np.isfinite(steps["loss"])).all():
            raise DivergedError(f"the loss is not finite at step {step + 1 - len(finite) + finite.argmin()}")
        seconds, examples = time.perf_counter() - self._since, steps["examples"].sum()
        return {name: steps[name].sum() / examples for name in ("loss", "radius", "capped")} | {
            "gradient_norm": steps["gradient_norm"].mean(),
            "c": steps["c"][-1],
            "examples_per_second": examples / seconds,
            "data_wait": self._waited / seconds,
        }
