"""The runs of the comparison. Each result is a file, so that no run is made twice."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

import hypdist
from hypdist.cli.recipe import Task, configure
from hypdist.config.jobs import job_of
from hypdist.config.settings import Config
from hypdist.data.batches import batches
from hypdist.errors import DivergedError
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import replace
from hypdist.sharding.processes import Share
from recipes import icd10, wordnet
from tools.compare.search import Point
from tools.scale import step_times

NEGATIVES = 1024

_RECIPES: dict[str, Any] = {
    "icd10": functools.partial(icd10.Recipe, feature_dropout=0.1),
    "wordnet": wordnet.Recipe,
}


class Trial(NamedTuple):
    task: str
    head: str
    dim: int
    epochs: int
    point: Point = (0, 0)
    seed: int = 0
    tune: bool = False

    def __str__(self) -> str:
        rows = "tuning" if self.tune else f"seed{self.seed}"
        moved = f"scale{self.point[0]:+}_rate{self.point[1]:+}"
        return f"{self.task}_{self.head}_dim{self.dim}_epochs{self.epochs}_{moved}_{rows}"


class Trials:
    """Several processes may share one folder."""

    def __init__(self, out: Path, wordnet_folder: Path) -> None:
        self.out = out
        self._task: Callable[[str], Task] = functools.cache(
            lambda name: icd10.task() if name == "icd10" else wordnet.task(wordnet_folder)
        )

    def result(self, trial: Trial) -> dict[str, Any]:
        """The metrics of `hypdist eval`, with the settings and the size of the head."""
        return self._once(str(trial), lambda: self._train(trial))

    def step_seconds(self, trials: Sequence[Trial]) -> dict[str, float]:
        """By head, for trials that differ in nothing else. They take turns, in one process."""

        def measure() -> dict[str, float]:
            runs = [
                (
                    job.record,
                    batches(job.training_data(), job.record.spec.data.batch_size, Share(), range(61), 0),
                )
                for job in map(job_of, map(self._config, trials))
            ]
            return dict(zip(heads, step_times(runs, 61), strict=True))

        heads = [trial.head for trial in trials]
        return self._once("_".join([trials[0].task, f"dim{trials[0].dim}", "steps", *heads]), measure)

    def _once(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.out / "results" / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                replace(path, json.dumps(measure()).encode())
                jax.clear_caches()
            return json.loads(path.read_text())

    def _config(self, trial: Trial) -> Config:
        recipe = _RECIPES[trial.task](
            **{name: getattr(trial, name) for name in ("head", "dim", "epochs", "seed", "tune")},
            out=self.out / "runs" / str(trial),
            negatives=NEGATIVES,
            checkpoint_every=10**6,
        )
        return configure(recipe, trial.task, self._task(trial.task), trial.epochs)

    def _train(self, trial: Trial) -> dict[str, Any]:
        started = time.monotonic()
        shutil.rmtree(self.out / "runs" / str(trial), ignore_errors=True)
        config = self._config(trial)
        default = job_of(config).record.spec
        settings = {
            "logit_scale": default.model.loss.logit_scale * 2.0 ** trial.point[0],
            "learning_rate": default.schedule.learning_rate * 2.0 ** trial.point[1],
        }
        try:
            head = hypdist.train(dataclasses.replace(config, **settings)).model.head
        except DivergedError:
            if not trial.tune:
                raise
            found = {"p@1": 0.0, "diverged": True}
        else:
            scores = RunFolder(config.out).logged()[-1]
            found = {name.removeprefix("valid/"): value for name, value in scores.items() if "/" in name}
            found["table_bytes"] = sum(array.nbytes for array in head.get_weights().values())
        shutil.rmtree(config.out)
        return found | settings | {"seconds": time.monotonic() - started}
