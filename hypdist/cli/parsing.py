"""Options from flags, over those from a file."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from hypdist.config import files
from hypdist.config.defaults import is_default, unmarked
from hypdist.config.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromFile(Settings):
    config: Path | None = None
    """A TOML file of these options. Flags override it."""


Options = TypeVar("Options", bound=FromFile)


def parse(kind: type[Options], args: Sequence[str] | None = None, prog: str | None = None) -> Options:
    marked: dict[str, Any] = {
        field.name: field.default for field in dataclasses.fields(kind) if is_default(field.default)
    }
    scan = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    for name in {"config", "epochs", "steps", *marked}:
        scan.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, nargs="?", default=argparse.SUPPRESS)
    flags = vars(scan.parse_known_args(args)[0])
    if not flags.get("config"):
        return tyro.cli(kind, args=args, prog=prog)
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    values = dict.fromkeys(required, tyro.MISSING) | files.read(Path(flags["config"]), kind, overridden=flags)
    # tyro's cache would confuse a marked default with an equal plain one, so the marks go back on afterwards.
    plain = {name: unmarked(value) for name, value in marked.items()}
    parsed = tyro.cli(kind, args=args, prog=prog, default=kind(**plain | values))
    return dataclasses.replace(
        parsed, **{name: marked[name] for name in marked.keys() - values.keys() - flags.keys()}
    )
