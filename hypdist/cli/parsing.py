"""Options from flags, over those from a file."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from hypdist.config import files
from hypdist.config.settings import Settings
from hypdist.parts import Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromFile(Settings):
    config: Path | None = None
    """A TOML file of these options. Flags override it."""


Options = TypeVar("Options", bound=FromFile)


def parse(kind: type[Options], args: Sequence[str] | None = None, prog: str | None = None) -> Options:
    """An option that is given, even as None, takes the place of a recipe's preset."""
    presets = _presets(kind)
    flags = _flags_among(["config", "epochs", "steps", *presets], args, prog)
    from_file: dict[str, Any] = {}
    options: dict[str, Any] = {"args": args, "prog": prog}
    if flags.get("config"):
        from_file = files.read(Path(flags["config"]), kind, overridden=flags)
        required = (field.name for field in dataclasses.fields(kind) if _is_required(field))
        options["default"] = kind(**dict.fromkeys(required, tyro.MISSING) | from_file)
    if presets:
        listed = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in presets.items())
        options["description"] = f"{inspect.getdoc(kind)}\n\nThis recipe's own defaults: {listed}"
    kept = {name: value for name, value in presets.items() if name not in flags and name not in from_file}
    return dataclasses.replace(tyro.cli(kind, **options), presets=kept)


def _presets(kind: type[FromFile]) -> Values:
    (field,) = (field for field in dataclasses.fields(kind) if field.name == "presets")
    assert callable(field.default_factory)
    return dict(field.default_factory())


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _flags_among(names: Sequence[str], args: Sequence[str] | None, prog: str | None) -> dict[str, Any]:
    """Which of these options the command line has, which tyro does not tell."""
    scan = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    for name in set(names):
        scan.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, nargs="?", default=argparse.SUPPRESS)
    return vars(scan.parse_known_args(args)[0])
