"""`hypdist export`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro

from hypdist.cli.arguments import Trained


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(Trained):
    """Write a run's model as safetensors and JSON, to load on one device without Orbax."""

    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="OUT")]
    """A new or empty folder."""

    def run(self) -> None:
        from hypdist.inference.classifier import Classifier

        Classifier(self.load()).export(self.out)
