"""The `hypdist` command: one module a verb."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tyro

from hypdist.cli.evaluate import Evaluate
from hypdist.cli.predict import Predict
from hypdist.cli.reporting import one_line_errors
from hypdist.cli.train import Train


def main(args: Sequence[str] | None = None) -> None:
    with one_line_errors():
        verbs: dict[str, Any] = {"train": Train, "eval": Evaluate, "predict": Predict}
        description = "Train and use classifiers with sharded hyperbolic heads."
        tyro.extras.subcommand_cli_from_dict(verbs, prog="hypdist", description=description, args=args).run()
