"""`hypdist train`."""

from __future__ import annotations

import dataclasses

from hypdist import training
from hypdist.cli.arguments import File


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(training.Config):
    """Train a classifier. Repeating the command resumes it."""

    train: File
    """A tab-separated file with `label` and `text` columns."""

    def run(self) -> None:
        training.train(self)
