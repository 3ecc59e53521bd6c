"""`hypdist train`."""

from __future__ import annotations

import dataclasses

from hypdist import training
from hypdist.cli.arguments import File
from hypdist.cli.startup import start
from hypdist.training.config import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Config):
    """Train a classifier. Repeating the command resumes it."""

    train: File
    """The training file, or a glob of them in quotes."""

    def run(self) -> None:
        from absl import logging

        logging.set_verbosity(logging.FATAL)  # Orbax logs tracebacks for faults that are reported anyway.
        start(self, self.cache)
        training.train(self)
