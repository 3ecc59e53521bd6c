"""`hypdist train`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import tyro

from hypdist import training


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(training.Config):
    """Train a classifier. Repeating the command resumes it."""

    train: tyro.conf.Positional[Path]
    """A tab-separated file with `label` and `text` columns."""

    def run(self) -> None:
        training.train(self)
