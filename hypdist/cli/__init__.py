"""The `hypdist` command: one module a verb. A verb imports JAX only when it runs, so `--help` is quick."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tyro

from hypdist.cli.doctor import Doctor
from hypdist.cli.evaluate import Evaluate
from hypdist.cli.export import Export
from hypdist.cli.plan import Plan
from hypdist.cli.plot import Plot
from hypdist.cli.predict import Predict
from hypdist.cli.reporting import one_line_errors
from hypdist.cli.train import Train

VERBS: dict[str, Any] = {
    "train": Train,
    "eval": Evaluate,
    "predict": Predict,
    "export": Export,
    "plan": Plan,
    "plot": Plot,
    "doctor": Doctor,
}


def main(args: Sequence[str] | None = None) -> None:
    with one_line_errors():
        description = "Train and use classifiers with sharded hyperbolic heads."
        tyro.extras.subcommand_cli_from_dict(VERBS, prog="hypdist", description=description, args=args).run()
