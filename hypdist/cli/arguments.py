"""The arguments that the verbs share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import tyro

from hypdist.cli.startup import start
from hypdist.config.settings import Placement, values_of
from hypdist.data.rows import Reading, ReadingOptions

if TYPE_CHECKING:
    from hypdist.data.batches import Dataset
    from hypdist.inference.ranker import Ranker

Run = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
File = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE")]
Flag = tyro.conf.FlagCreatePairsOff[bool]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained(Placement):
    run_dir: Run
    """The run folder, or an export."""
    checkpoint: str = "latest"
    """latest, best, or a step."""
    encoder: str | None = None
    """module:factory, if the run was trained with your own encoder."""
    add_classes: Path | None = None
    """A table of further classes' label and text. Each is placed by its text, with no training."""

    def load(self, *, head_only: bool = False) -> Ranker:
        from hypdist.data import class_texts
        from hypdist.encoders.custom.code import OwnCode
        from hypdist.inference.loading import Checkpoint, open_head, open_run

        start(self, getattr(self, "cache", None))
        checkpoint = cast(
            Checkpoint, int(self.checkpoint) if self.checkpoint.isdecimal() else self.checkpoint
        )
        texts = self.add_classes and class_texts.read(self.add_classes)
        if head_only and not texts:
            return open_head(self.run_dir, self.make_mesh(), checkpoint)
        ranker = open_run(self.run_dir, self.make_mesh(), OwnCode(), checkpoint, self.encoder)
        return ranker.with_classes(texts) if texts else ranker


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithHierarchy(Trained):
    hierarchy: Path | None = None
    """A table of the labels' child and parent. Default: the run's."""

    def load(self, *, head_only: bool = False) -> Ranker:
        from hypdist.data.hierarchy import Hierarchy

        hierarchy = self.hierarchy and Hierarchy.read(self.hierarchy)
        ranker = super().load(head_only=head_only)
        record = dataclasses.replace(ranker.record, hierarchy=hierarchy or ranker.record.hierarchy)
        return dataclasses.replace(ranker, record=record)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Querying(ReadingOptions, Trained):
    file: File
    """A data file, a glob of them, or - for standard input."""
    cache: Path | None = None
    """Where compiled programs are kept, and where several processes keep the prepared file."""

    def reading(self, trained: Reading, labelled: bool) -> Reading:
        """With the run's column options where none are given."""
        given = {name: value for name, value in values_of(ReadingOptions, self).items() if value is not None}
        given.setdefault("format", None)
        literal = labelled and trained.literal
        return dataclasses.replace(trained, **given, literal=literal, inherited=self.text_column is None)

    def datasets(self, ranker: Ranker, *, labelled: bool) -> Iterator[Dataset]:
        from hypdist.data.cache import Cache

        inputs = dataclasses.replace(ranker.inputs, cache=Cache(self.cache))
        return inputs.of_file(self.file, self.reading(ranker.record.origin.reading, labelled), labelled)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answering(Querying):
    keep_blank: Flag = False
    """Answer blank lines too, as empty texts."""
    id_column: str | None = None
    """A column to carry through to the answers. An image's id is otherwise its path."""

    def reading(self, trained: Reading, labelled: bool) -> Reading:
        return dataclasses.replace(
            super().reading(trained, labelled), keep_blank=self.keep_blank, id_column=self.id_column
        )
