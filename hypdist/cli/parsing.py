"""Parses training options from the command line and from a --config file."""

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
    """Parses the command line into the dataclass `kind`.

    Flags override the --config file, and both override a recipe's presets (its own defaults). A preset is
    applied later, to an option that is still None. So the result's `presets` drops every option that the user
    gave, which lets `--negatives None` turn a preset off.
    """
    presets = _presets(kind)
    # A flag for either epochs or steps overrides both in the file, so `files.read` must know of them.
    flags = _flags_among(["config", "epochs", "steps", *presets], args, prog)
    from_file: dict[str, Any] = {}
    options: dict[str, Any] = {"args": args, "prog": prog}
    if flags.get("config"):
        from_file = files.read(Path(flags["config"]), kind, overridden=flags)
        required = (field.name for field in dataclasses.fields(kind) if _is_required(field))
        # The file's values become tyro's defaults. A required option that the file lacks stays required.
        defaults = dict.fromkeys(required, tyro.MISSING) | from_file
        options["default"] = kind(**defaults)
    if presets:
        listed = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in presets.items())
        options["description"] = f"{inspect.getdoc(kind)}\n\nThis recipe's own defaults: {listed}"
    kept = {name: value for name, value in presets.items() if name not in flags and name not in from_file}
    return dataclasses.replace(tyro.cli(kind, **options), presets=kept)


def _presets(kind: type[FromFile]) -> Values:
    """The default of `kind`'s `presets` field, which is empty unless `kind` is a recipe's settings."""
    (field,) = (field for field in dataclasses.fields(kind) if field.name == "presets")
    assert callable(field.default_factory)
    return dict(field.default_factory())


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _flags_among(names: Sequence[str], args: Sequence[str] | None, prog: str | None) -> dict[str, Any]:
    """Finds which of the options `names` are on the command line, and returns them with their raw values.

    This takes a pass of its own, because tyro's result does not tell a given value from a default.
    """
    scan = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    for name in set(names):
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        scan.add_argument(*spellings, nargs="?", default=argparse.SUPPRESS)
    return vars(scan.parse_known_args(args)[0])
