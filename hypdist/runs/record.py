"""All that a run knows besides its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from flax import nnx

from hypdist.choices import Json
from hypdist.data.cache import Cache
from hypdist.data.classes import Classes
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Reading
from hypdist.encoders.custom.code import Featurize
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.inputs import Inputs
from hypdist.model.module import Model
from hypdist.model.scores import Calibration, ScoreMap
from hypdist.parts import Part, Values
from hypdist.runs.spec import RunSpec


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a repeated command needs to know of the one that began the run."""

    chosen: Sequence[str] = ()
    """The settings that the user left open, and that keep the values that they got."""
    ignored: Values = dataclasses.field(default_factory=dict)
    """Settings without effect that this run may be given all the same."""
    parent: Sequence[str] = ()
    """The paths by which the run that it started from has been named."""
    reading: Reading = dataclasses.field(default_factory=Reading)


@dataclasses.dataclass(frozen=True)
class Record:
    spec: RunSpec
    classes: Classes
    featurizer: Featurizer | None
    hierarchy: Hierarchy | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)
    backend: dict[str, Json] | None = None
    """What "auto" chose: its `implementation` and `tile`, for a `device` kind and a version of `jax`."""
    stopped: int | None = None
    """The best step, where the run ran out of patience."""
    scores: dict[str, float] | None = None
    """Of the weights that were opened with it, on the run's validation rows."""
    step: int | None = None
    """At which those weights were saved."""
    calibration: Calibration | None = None

    def score_map(self, model: Model) -> ScoreMap:
        return self.calibration or self.spec.model.loss.raw_scores(model.head)

    def with_other_weights(self) -> Record:
        """For weights or classes that the calibration was not fitted to. They keep all but its rule."""
        return dataclasses.replace(self, calibration=self.calibration and self.calibration.without_rule())

    @property
    def last_step(self) -> int:
        return self.stopped or self.spec.schedule.steps

    @property
    def progress(self) -> str | None:
        """How far its weights are, if they are not the last."""
        return f"step {self.step} of {self.last_step}" if self.step and self.step < self.last_step else None

    def inputs(self, featurize: Featurize | None, cache: Cache) -> Inputs:
        encoder, exclude = self.spec.model.encoder, self.spec.data.exclude_own_class
        reading = dataclasses.replace(self.origin.reading, vetted=False)  # That holds only for its own files.
        return Inputs(encoder, self.classes, self.featurizer, featurize, cache, exclude, reading)

    def new_model(self, own: nnx.Module | None) -> Model:
        return Model(self.spec.model, len(self.classes), self.featurizer, self.spec.data.seed, own)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logging(Part):
    """What a run writes, and when. Its result does not depend on these."""

    checkpoint_every: int
    keep_checkpoints: int
    log_every: int
    profiled: range
    workers: int
    cache: Path | None
