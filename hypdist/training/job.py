"""What a session of training is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import optax

from hypdist.choices import Json
from hypdist.data.batches import Dataset, Source
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.elements import GrainDataset
from hypdist.encoders.custom.code import OwnCode
from hypdist.encoders.inputs import Inputs
from hypdist.errors import UsageError
from hypdist.inference.metrics import require_known
from hypdist.kernels.selection import Implementation
from hypdist.runs.folder import RunFolder
from hypdist.runs.record import Logging, Record
from hypdist.training.prepare import TrainingRows, name_of

Callback = Callable[[dict[str, Json]], object]


class Hooks(NamedTuple):
    """What only a caller in Python can give."""

    optimizer: optax.GradientTransformation | None = None
    callbacks: Sequence[Callback] = ()


class Sources(NamedTuple):
    """The rows of a run, with their features."""

    data: Source
    valid: Dataset | None
    texts: Dataset | None
    """With a row for each class."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """All that `session.run` needs to start or resume a run."""

    record: Record
    rows: TrainingRows
    valid: Path | GrainDataset | None
    own: OwnCode
    """The user's own encoder and featurize function, if any."""
    hooks: Hooks
    folder: RunFolder
    saved: Record | None
    """The record that the folder already has, if this job resumes a run."""
    parent: Path | None
    """The run that a new one starts from."""
    logging: Logging
    cache: Cache
    """Shared with the processes that prepare along with this one."""
    implementation: Implementation
    repeat: str | None
    """The text of repeat.toml, the settings that train this run again. None if it needs the user's code."""

    @property
    def inputs(self) -> Inputs:
        """Turns rows into features in this process alone."""
        inputs = self.record.inputs(self.own.featurize, Cache(self.logging.cache))
        return dataclasses.replace(inputs, reading=self.record.origin.reading)

    @property
    def _shared_inputs(self) -> Inputs:
        """As `inputs`, but the processes share the work, through `cache`."""
        return dataclasses.replace(self.inputs, cache=self.cache)

    def sources(self) -> Sources:
        return Sources(self.training_data(), self.validation_data(), self.class_texts())

    def training_data(self) -> Source:
        """The labelled training rows. Their features are made here, which takes time."""
        content = self.rows.content
        return (
            self._shared_inputs.of_corpus(content, "training").labelled()
            if isinstance(content, Corpus)
            else content
        )

    def class_texts(self) -> Dataset | None:
        """With a row for each class."""
        if (texts := self.rows.texts) is None:
            return None
        return dataclasses.replace(self.inputs, exclude_own_class=False).of_corpus(texts, "class")

    def validation_data(self) -> Dataset | None:
        if self.valid is None:
            return None
        dataset = self._shared_inputs.of_source(self.valid, "validation")
        if not len(dataset.labelled()):
            raise UsageError(f"no row of {name_of(self.valid)} has a label")
        # A run resumed from an older version (`vetted`) skips this check, as do labels that are a range.
        if not self.inputs.reading.vetted and not isinstance(dataset.names, range):
            require_known(dataset.names, self.record.classes, name_of(self.valid))
        return dataset
