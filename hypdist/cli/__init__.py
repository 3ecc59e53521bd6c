"""The `hypdist` command. Each subcommand, or verb, has a module of its own.

A verb is a dataclass with a `run` method. tyro turns its fields into options, and their docstrings into help.
A verb imports JAX only when it runs, so `--help` is quick.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Protocol

import tyro

from hypdist.cli.calibrate import Calibrate
from hypdist.cli.doctor import Doctor
from hypdist.cli.embed import Embed
from hypdist.cli.evaluate import Evaluate
from hypdist.cli.export import Export
from hypdist.cli.launch import Launch, parse_launch
from hypdist.cli.parsing import parse
from hypdist.cli.plan import Plan
from hypdist.cli.plot import Plot
from hypdist.cli.predict import Predict
from hypdist.cli.reporting import one_line_errors
from hypdist.cli.serve import Serve
from hypdist.cli.startup import joined
from hypdist.cli.train import Train
from hypdist.config.settings import Placement


class Verb(Protocol):
    def run(self) -> None: ...


VERBS: dict[str, Callable[..., Verb]] = {
    "train": Train,
    "eval": Evaluate,
    "calibrate": Calibrate,
    "predict": Predict,
    "serve": Serve,
    "embed": Embed,
    "export": Export,
    "plan": Plan,
    "plot": Plot,
    "doctor": Doctor,
    "launch": Launch,
}


def main(args: Sequence[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else list(args)
    with one_line_errors():
        # These two need more than tyro: train reads a --config file, and launch passes options on to train.
        if args[:1] == ["train"]:
            verb: Verb = parse(Train, args[1:], prog="hypdist train")
        elif args[:1] == ["launch"]:
            verb = parse_launch(args[1:])
        else:
            description = "Train and use classifiers with sharded hyperbolic heads."
            verb = tyro.extras.subcommand_cli_from_dict(
                VERBS, prog="hypdist", description=description, args=args
            )
        # doctor joins the other processes by itself, so that it can report a failure as one of its checks.
        if isinstance(verb, Placement) and not isinstance(verb, Doctor):
            with joined(verb):
                verb.run()
        else:
            verb.run()
