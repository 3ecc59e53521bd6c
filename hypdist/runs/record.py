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
    """How the run was first asked for, so that the same command can resume it."""

    chosen: Sequence[str] = ()
    """The settings that the user left unset and hypdist chose. On resuming, they keep their saved values."""
    ignored: Values = dataclasses.field(default_factory=dict)
    """Settings without effect that an earlier release accepted for this run, so resuming accepts them too."""
    parent: Sequence[str] = ()
    """Each spelling of its `--init-from` path: as it was given, and resolved."""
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
    """If `patience` stopped the run early, the step of the weights that it ended with."""
    scores: dict[str, float] | None = None
    """The validation metrics of the weights that were loaded with this record."""
    step: int | None = None
    """The step at which those weights were saved."""
    calibration: Calibration | None = None

    def score_map(self, model: Model) -> ScoreMap:
        return self.calibration or self.spec.model.loss.raw_scores(model.head)

    def with_other_weights(self) -> Record:
        """A copy for weights or classes that the calibration was not fitted to.

        It keeps the calibration but drops its `DecisionRule`, whose target precision would no longer hold.
        """
        return dataclasses.replace(self, calibration=self.calibration and self.calibration.without_rule())

    @property
    def last_step(self) -> int:
        return self.stopped or self.spec.schedule.steps

    @property
    def progress(self) -> str | None:
        """A phrase such as "step 500 of 2000" if the weights are from before the last step, or else None."""
        return f"step {self.step} of {self.last_step}" if self.step and self.step < self.last_step else None

    def inputs(self, featurize: Featurize | None, cache: Cache) -> Inputs:
        encoder, exclude = self.spec.model.encoder, self.spec.data.exclude_own_class
        # `vetted` waives checks for the files that the run trained on. New input must pass them.
        reading = dataclasses.replace(self.origin.reading, vetted=False)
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
    """The steps that the profiler traces (`--profile`)."""
    workers: int
    """How many of Grain's processes make batches."""
    cache: Path | None
