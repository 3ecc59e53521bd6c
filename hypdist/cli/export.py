"""`hypdist export`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from hypdist.choices import Runtime
from hypdist.cli.arguments import Flag, Trained
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(Trained):
    """Write a run's model as safetensors and JSON, or as a program for another runtime."""

    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """A new or empty folder."""

    to: Runtime | None = None
    """Write a program that takes features, tokens or pixels, and gives the best classes."""
    top_k: int = 5
    """How many that program gives."""
    index: Flag = False
    """Add an index, so that a prediction scores only a shortlist of the classes."""
    queries: Path | None = None
    """A file of typical input, as predict takes it, to tune and measure the index on. Default: made up."""

    def run(self) -> None:
        from hypdist.inference.exporting import export

        if self.top_k != Export.top_k and not self.to:
            raise UsageError("--top-k has no effect without --to")
        ranker, datasets = self.load(), None
        if self.queries:
            parts = ranker.inputs.parts_of(self.queries, labelled=False)
            datasets = (part.dataset for part in parts if part.dataset is not None)
        export(ranker, self.out, self.to, self.top_k, self.index, datasets)
