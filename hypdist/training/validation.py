"""Scoring a run on its validation rows, so that its checkpoints can be compared."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

from jax.sharding import Mesh

from hypdist.data.batches import Dataset
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.runs import checkpoints
from hypdist.runs.logs import Logs
from hypdist.sharding.peers import on_leader
from hypdist.training.job import Job

Scores = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Validation:
    job: Job
    mesh: Mesh
    dataset: Dataset

    @property
    def rows(self) -> str:
        """A short fingerprint of the validation rows, which the log keeps beside their scores."""
        return self.dataset.fingerprint[-12:]

    def __call__(self, model: Model) -> Scores:
        return Ranker(model, self.job.record, self.job.inputs, self.mesh).evaluate([self.dataset])

    @functools.cached_property
    def _blueprint(self) -> Blueprint:
        return Blueprint(self.job.record.new_model, self.mesh, self.job.own.encoder)

    def missing(self) -> dict[int, Scores]:
        """Scores, by step, the checkpoints that have no scores on these rows, as after a new `--valid`."""
        folder, found = self.job.folder, {}

        def needs_scores(step: int) -> bool:
            # Regular checkpoints are due, as is any that was scored before. One saved for a signal is not.
            due = step % self.job.logging.checkpoint_every == 0 or folder.validation(step)
            return bool(due) and not folder.validation(step, self.rows)

        for step in on_leader(lambda: list(filter(needs_scores, folder.steps()))):
            with contextlib.suppress(checkpoints.DamagedError):
                found[step] = self(self._blueprint.model(checkpoints.restore(folder, step, self._blueprint)))
        return found


def revisit(job: Job, finished: Ranker, validation: Validation | None, claim: Callable[[], object]) -> None:
    """Validates a finished run whose command was repeated, and records any new scores or new hierarchy.

    Its folder may be read-only, so it is locked (by `claim`) and written only if there is something new.
    """
    scores = validation(finished.model) if validation else {}
    last_step = job.record.last_step

    def differs_from_folder() -> bool:
        old_edges, new_edges = (
            record and record.hierarchy and record.hierarchy.edges() for record in (job.saved, job.record)
        )
        lines = (line for line in reversed(job.folder.comparable()) if line["step"] == last_step)
        logged = next((line for line in lines if "valid/p@1" in line), {})
        shared = [name for name in scores if f"valid/{name}" in logged]
        same_scores = shared and all(
            math.isclose(logged[f"valid/{name}"], scores[name], abs_tol=1e-4) for name in shared
        )
        return old_edges != new_edges or bool(scores and not same_scores)

    def write(earlier_scores: dict[int, Scores]) -> None:
        job.folder.write(finished.record, job.repeat)
        if validation:
            with Logs(job.folder, last_step, last_step, job.hooks.callbacks) as logs:
                for step, found in (earlier_scores | {last_step: scores}).items():
                    logs.validation(step, found, validation.rows)

    if on_leader(differs_from_folder):
        on_leader(claim)
        missing = validation.missing() if validation else {}  # All processes take part in scoring.
        on_leader(lambda: write(missing))
