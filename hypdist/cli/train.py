"""`hypdist train`."""

from __future__ import annotations

import dataclasses

from hypdist.cli.arguments import File
from hypdist.cli.parsing import FromFile
from hypdist.cli.startup import import_trainer, start
from hypdist.config.settings import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(FromFile, Config):
    """Train a classifier. Repeating the command resumes it."""

    train: File
    """The training file, or a glob of them in quotes."""

    def run(self) -> None:
        import_trainer()
        from absl import logging

        from hypdist.trainer import train

        logging.set_verbosity(logging.FATAL)  # Orbax logs tracebacks for faults that are reported anyway.
        start(self, self.cache)
        train(self)
