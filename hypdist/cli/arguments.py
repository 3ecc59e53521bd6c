"""The arguments that the verbs share."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import tyro

from hypdist.cli.startup import start
from hypdist.config.settings import Placement, values_of
from hypdist.data.rows import Reading, ReadingOptions

if TYPE_CHECKING:
    from hypdist.encoders.inputs import Inputs
    from hypdist.inference.ranker import Ranker

Run = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
File = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE")]
Flag = tyro.conf.FlagCreatePairsOff[bool]
"""A switch such as --json, for which tyro adds no --no-json."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained(Placement):
    """The options of a verb that loads a trained model."""

    run_dir: Run
    """The run folder, or an export."""
    checkpoint: str = "latest"
    """latest, best, or a step."""
    encoder: str | None = None
    """module:factory, if the run was trained with your own encoder."""
    add_classes: Path | None = None
    """A table of new classes, with columns label and text. Each is placed by its text, with no training."""

    def load(self, *, head_only: bool = False) -> Ranker:
        """Loads the model. `head_only` skips the encoder, unless it is needed to embed added classes."""
        from hypdist.data.side_files import read_class_texts
        from hypdist.encoders.custom.code import OwnCode
        from hypdist.inference.loading import Checkpoint, open_head, open_run

        start(self, getattr(self, "cache", None))  # Only the `Querying` verbs have --cache.
        checkpoint = cast(
            Checkpoint, int(self.checkpoint) if self.checkpoint.isdecimal() else self.checkpoint
        )
        if head_only and not self.add_classes:
            return open_head(self.run_dir, self.make_mesh(), checkpoint)
        exact = getattr(self, "exact", True)  # Only the `Ranking` verbs use an index.
        ranker = open_run(self.run_dir, self.make_mesh(), OwnCode(), checkpoint, self.encoder, exact=exact)
        if not self.add_classes:
            return ranker
        return ranker.with_classes(
            read_class_texts(self.add_classes, ranker.inputs.reading, ranker.record.classes)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking(Trained):
    """The options of a verb that ranks classes."""

    exact: Flag = False
    """Score every class, even if the export has an index."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithHierarchy(Trained):
    """The options of a verb that can use another label hierarchy than the run's."""

    hierarchy: Path | None = None
    """A table of the labels' child and parent. Default: the run's."""

    def load(self, *, head_only: bool = False) -> Ranker:
        from hypdist.data.side_files import read_hierarchy

        ranker = super().load(head_only=head_only)
        if not self.hierarchy:
            return ranker
        exact_labels = ranker.inputs.reading.exact_labels or getattr(self, "exact_labels", False)
        hierarchy = read_hierarchy(self.hierarchy, Reading(exact_labels=exact_labels), ranker.record.classes)
        return dataclasses.replace(ranker, record=dataclasses.replace(ranker.record, hierarchy=hierarchy))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Querying(ReadingOptions, Trained):
    """The options of a verb that runs a trained model on a data file."""

    file: File
    """A data file, a glob of them, or - for standard input."""
    cache: Path | None = None
    """Where compiled programs are kept."""

    def reading(self, trained: Reading) -> Reading:
        """How to read `file`: as the training file was read (`trained`), except for the options given."""
        given = {name: value for name, value in values_of(ReadingOptions, self).items() if value}
        given["format"] = self.format  # Even if None: this file's format need not be the training file's.
        names_a_column = bool(self.text_column or self.image_column)
        if names_a_column:  # Naming either column replaces the run's choice of both.
            trained = dataclasses.replace(trained, text_column=None, image_column=None)
        # An `inherited` reading's columns are the run's choice, and so need not apply to this file.
        # A `vetted` reading skips checks that the training rows have passed. This file has not passed them.
        return dataclasses.replace(trained, **given, inherited=not names_a_column, vetted=False)

    def inputs(self, ranker: Ranker) -> Inputs:
        from hypdist.data.cache import Cache

        reading = self.reading(ranker.inputs.reading)
        return dataclasses.replace(ranker.inputs, cache=Cache(self.cache), reading=reading)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answering(Querying):
    """The options of a verb that writes one answer for each row of the file."""

    keep_blank: Flag = False
    """Give a blank row the model's answer for an empty text. By default its answer is empty."""
    id_column: str | None = None
    """A column to carry through to the answers, or several with commas between. Default: an image's path."""

    def reading(self, trained: Reading) -> Reading:
        reading = super().reading(trained)
        return dataclasses.replace(reading, keep_blank=self.keep_blank, id_column=self.id_column)
