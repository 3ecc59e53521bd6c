"""All that a run's result depends on. Two runs are the same run when their specs are equal."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

from hypdist.choices import Decay, Optimizer
from hypdist.model.spec import ModelSpec
from hypdist.parts import Part, Values

_OTHER = {"digest": "other rows", "texts_digest": "other --class-texts", "features_digest": "other features"}
"""How `RunSpec.differences` words a changed digest, whose value would tell the user nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSpec(Part):
    digest: str
    """Of the training rows, whatever their file's name and format."""
    batch_size: int
    seed: int
    accumulate: int = 1
    texts_digest: str | None = None
    """A digest of the classes' texts (`--class-texts`), if there are any."""
    exclude_own_class: bool = False
    features_digest: str | None = None
    """A digest of sampled features, for a Grain data set whose `digest` covers only its labels."""
    raw_scores: bool = False
    """Whether the scores are left uncalibrated."""
    aside_rows: int = 0
    """How many training rows are held out until the step `aside_until`, to calibrate on. To make up for the
    steps that they missed, they are then oversampled until the step `repeated_until`. No option sets these
    three: `training.calibration.plan` does."""
    aside_until: int = 0
    repeated_until: int = 0
    forget: bool = False
    """Whether `--init-from` gives only weights, so that classes that the rows lack are dropped."""
    earlier_classes: int = 0
    """How many classes an update inherits from its `--init-from` run. They come first. No option sets it."""

    @property
    def is_update(self) -> bool:
        """Whether it adds to an earlier run, whose classes it keeps even if its own rows lack them."""
        return self.earlier_classes > 0

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.accumulate


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSpec(Part):
    optimizer: Optimizer | Literal["own"]
    weight_decay: float
    clip_norm: float | None = None
    decays_all: bool = False
    """Whether the decay reaches biases and norms too. No option sets it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(Part):
    """The one part that may change while steps remain."""

    learning_rate: float
    steps: int
    encoder_rate: float | None = None
    warmup: int | None = None
    schedule: Decay = "linear"
    patience: int | None = None


@dataclasses.dataclass(frozen=True)
class RunSpec:
    data: DataSpec
    model: ModelSpec
    optimizer: OptimizerSpec
    schedule: Schedule

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> RunSpec:
        return cls(
            DataSpec.of(settings), ModelSpec.of(settings), OptimizerSpec.of(settings), Schedule.of(settings)
        )

    @property
    def updates_in_place(self) -> bool:
        """Whether a table's rows can be updated as their gradient is computed, before all of it is known.

        Clipping needs the whole gradient's norm first, and the user's own optimizer may need anything.
        """
        return self.optimizer.optimizer != "own" and not self.optimizer.clip_norm

    @property
    def rows_follow_texts(self) -> bool:
        """Whether training steps re-encode class texts and move the head's rows to match.

        Otherwise the texts are encoded only at the end. With the full softmax and a deep encoder, most
        encodings would be stale, and would undo what the rows have learned.
        """
        encoder = self.model.encoder
        affordable = bool(self.model.loss.sampled_classes) or encoder.cheap or encoder.freeze_encoder
        return self.data.texts_digest is not None and affordable and not self.data.is_update

    def sections(self) -> dict[str, Values]:
        """The settings grouped by part, as config.json stores them."""
        names = self.model.names
        return {
            "data": self.data.settings(),
            **{
                option: {option: names[option]} | part.settings() for option, part in self.model.parts.items()
            },
            "optimizer": self.optimizer.settings(),
            "schedule": self.schedule.settings(),
        }

    def settings(self) -> Values:
        """`of` makes the same spec from them."""
        return joined(self.sections())

    def differences(self, saved: RunSpec, step: int) -> list[str]:
        """The reasons why this run cannot resume from `saved`'s checkpoint of `step`. Empty if it can."""
        steps = self.schedule.steps
        # Give `saved` our values of the settings that may change, so that they do not show as differences:
        # the whole schedule while steps remain, and otherwise only its number of steps.
        schedule = self.schedule if step < steps else dataclasses.replace(saved.schedule, steps=steps)
        old, new = dataclasses.replace(saved, schedule=schedule).settings(), self.settings()
        changes = [
            _OTHER.get(name) or f"{name} {old[name]}, not {value}"
            for name, value in new.items()
            if old.get(name, value) != value
        ]
        if step > steps:
            changes.append(f"{step} steps already, more than {steps}")
        return changes


def joined(sections: Mapping[str, Values]) -> Values:
    return {name: value for section in sections.values() for name, value in section.items()}
