"""The steps of a run, with their logs and checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import Batch
from hypdist.errors import UsageError
from hypdist.model.blueprint import Blueprint
from hypdist.runs.checkpoints import Saver
from hypdist.runs.logs import Logs
from hypdist.runs.places import staged
from hypdist.sharding.peers import is_leader, on_leader
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.terminal import warn
from hypdist.training import health, signals
from hypdist.training.calibration import Calibrator
from hypdist.training.class_texts import Refresher
from hypdist.training.job import Job
from hypdist.training.messages import say
from hypdist.training.step import Report
from hypdist.training.validation import Scores, Validation
from hypdist.training.window import Window

Advance = Callable[..., tuple[nnx.State, Report]]
"""The jitted step, from `compiled_step`: it maps (state, batch, signals) to (state, `Report`)."""

_SETTLING_STEPS = 100
"""The steps that a session takes before it may warn of slow batches. Workers need time to start."""


class Loop(contextlib.ExitStack):
    """A run that is at `step` with `state`. Inside its `with` block, signals wait for a checkpoint."""

    def __init__(
        self,
        job: Job,
        blueprint: Blueprint,
        advance: Advance,
        state: nnx.State,
        step: int,
        validation: Validation | None,
        refresher: Refresher | None,
        calibrator: Calibrator,
    ) -> None:
        super().__init__()
        self.state, self.step = state, step
        self._job, self._blueprint, self._advance = job, blueprint, advance
        self._validation, self._refresher, self._calibrator = validation, refresher, calibrator
        self._first_step, self._last_step = step + 1, job.record.spec.schedule.steps
        self._saver = Saver(job.folder, blueprint, job.logging.keep_checkpoints)
        self._window = Window()
        self._local_devices = len(BatchShare.on(blueprint.mesh).parts)
        self._previous: Report | None = None
        # An update trains on a few new rows, whose outputs may be alike without any collapse.
        self._may_warn_of_collapse = not job.record.spec.data.is_update

    def run(self, batches: Iterator[Batch], earlier: dict[int, Scores]) -> bool:
        """Takes a step for each batch. Returns False if it stops early, as validation no longer improves.

        It first logs `earlier`: the scores of existing checkpoints by step, from `Validation.missing`.
        """
        self._open(earlier)
        for batch in self._arriving(batches):
            with self._profiled():
                signal = self._take_step(batch)
            if self.step == self._calibrator.aside_until:
                self._window.metrics(self.step)  # Raises if training has diverged.
                self.state = self._calibrator.take_rows_back(self.state, self._refresher)
            is_last = self.step == self._last_step
            saves = bool(signal) or is_last or self.step % self._job.logging.checkpoint_every == 0
            logs = saves or self.step % self._job.logging.log_every == 0
            if not logs:
                continue
            self._log()
            if is_last:
                self._finish()
            elif saves:
                self._checkpoint()
                if signal:
                    raise self._interrupted(signal)
                self._validate()
                if self._should_stop_early():
                    return False
            self._window.restart()
        return True

    def _open(self, earlier: dict[int, Scores]) -> None:
        job = self._job
        self._caught = self.enter_context(signals.deferred())
        self._logs: Logs | None = None
        if is_leader():
            self._logs = self.enter_context(Logs(job.folder, self.step, self._last_step, job.hooks.callbacks))
        self._profiler = self.enter_context(contextlib.ExitStack())
        self.callback(self._saver.wait)
        for step, scores in earlier.items():
            if step <= self.step:
                self._log_scores(step, scores)
        self._window.restart()

    def _arriving(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields the batches. If one cannot be read, as with a damaged image, it saves before it raises.

        With several processes it cannot save: that takes all of them, and only this one may have the error.
        """
        folder = self._job.folder
        try:
            yield from self._window.timed(batches)
        except UsageError as error:
            self._saver.wait()
            if jax.process_count() == 1 and self.step > folder.latest_step():
                self._saver.save(self.step, self.state)
                self._saver.wait()
            advice = "Fix the file, then run the same command to resume"
            raise UsageError(f"{error}; {folder.what_is_kept()}. {advice}") from None

    @contextlib.contextmanager
    def _profiled(self) -> Iterator[None]:
        """Around a step. A trace spans all of the steps that --profile names."""
        folder, profiled, step = self._job.folder, self._job.logging.profiled, self.step + 1
        if step in profiled and step == max(profiled.start, self._first_step):
            traces = folder.events if folder.local else self._profiler.enter_context(staged(folder.events))
            self._profiler.enter_context(jax.profiler.trace(str(traces)))
        yield
        if step + 1 == profiled.stop:
            jax.block_until_ready(self.state)
            self._profiler.close()

    def _take_step(self, batch: Batch) -> int:
        """Gives the number of a signal that all processes now know of, or 0."""
        caught = np.full(self._local_devices, max(self._caught, default=0), np.int32)
        self.state, report = self._advance(self.state, *to_devices(self._blueprint.mesh, (batch, caught)))
        self.step += 1
        self._window.reports.append(report)
        # Reading a report waits for its step. Reading the previous one leaves the devices busy with this
        # step, and keeps the host from queueing more.
        signal = 0 if self._previous is None else int(self._previous.signal)
        self._previous = report
        return max(self._caught, default=0) if jax.process_count() == 1 else signal

    def _log(self) -> None:
        metrics = self._window.metrics(self.step)
        if self._logs is None:
            return
        self._logs.training(self.step, metrics)
        has_settled = self.step - self._first_step + 1 >= _SETTLING_STEPS
        if self._job.rows.are_slow_to_read and has_settled and metrics["data_wait"] > 0.3:
            warn("the devices often wait for their batches; more --workers would make them sooner")
        if self._may_warn_of_collapse and self._window.spread() < health.COLLAPSED:
            self._may_warn_of_collapse = False
            warn(health.collapse(self._job.record, self.step))

    def _checkpoint(self) -> None:
        # With sampled classes, many rows lag behind their texts, so they catch up before they are saved.
        # That changes no later step, which encodes the text of every class that it scores anyway.
        is_regular = self.step % self._job.logging.checkpoint_every == 0
        if self._refresher and is_regular and self._job.record.spec.model.loss.sampled_classes:
            self.state = self._refresher(self.state)
        self.state = self._calibrator.before_saving(self.state)
        self._save()

    def _finish(self) -> None:
        if self._refresher:
            self.state = self._refresher.finish(self.state)
        self.state = self._calibrator.before_saving(self.state)
        self._validate()  # First, as once the last checkpoint exists no command runs this loop again.
        self._calibrator.finish(self.state, self.step)
        self._save()

    def _save(self) -> None:
        if self._logs is not None:
            self._logs.publish()
        self._saver.save(self.step, self.state)

    def _interrupted(self, signal: int) -> BaseException:
        self._saver.wait()
        say(f"saved step {self.step} and stopped; repeat the command to go on")
        return signals.ending(signal)

    def _validate(self) -> None:
        if self._validation:
            self._log_scores(self.step, self._validation(self._blueprint.model(self.state)))

    def _log_scores(self, step: int, scores: Scores) -> None:
        if self._logs is not None and self._validation:
            self._logs.validation(step, scores, self._validation.rows)

    def _should_stop_early(self) -> bool:
        patience = self._job.record.spec.schedule.patience
        if not (patience and self._validation):
            return False
        return on_leader(lambda: self._logs is not None and self._logs.since_best() >= patience)
