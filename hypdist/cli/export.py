"""`hypdist export`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from hypdist.choices import Runtime
from hypdist.cli.arguments import Trained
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

    def run(self) -> None:
        from hypdist.inference.classifier import Classifier

        if self.top_k != Export.top_k and not self.to:
            raise UsageError("--top-k has no effect without --to")
        Classifier(self.load()).export(self.out, to=self.to, top_k=self.top_k)
