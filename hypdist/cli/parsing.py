"""Options from flags, over those from a file."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import tyro

from hypdist.config import files
from hypdist.config.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromFile(Settings):
    config: Path | None = None
    """A TOML file of these options. Flags override it."""


Options = TypeVar("Options", bound=FromFile)


def parse(kind: type[Options], args: Sequence[str] | None = None, prog: str | None = None) -> Options:
    scan = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    for flag in ("--config", "--epochs", "--steps"):
        scan.add_argument(flag, nargs="?", default=argparse.SUPPRESS)
    flags = vars(scan.parse_known_args(args)[0])
    if not flags.get("config"):
        return tyro.cli(kind, args=args, prog=prog)
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    values = dict.fromkeys(required, tyro.MISSING) | files.read(Path(flags["config"]), kind, overridden=flags)
    return tyro.cli(kind, args=args, prog=prog, default=kind(**values))
