"""Settings in TOML: a flat table, with the names of the options."""

from __future__ import annotations

import dataclasses
import difflib
import glob
import tomllib
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from hypdist.errors import UsageError, require_choice
from hypdist.folders import address
from hypdist.model.kinds import is_factory, is_model

_NONE = "None"
"""TOML has no null, so this stands for it among numbers, as it does in a flag."""

_SPELLINGS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text in quotes"}


def read(path: Path, kind: type, overridden: Collection[str] = ()) -> dict[str, Any]:
    """Reads a TOML file into values for the fields of the dataclass `kind`.

    A relative path starts from the file's folder. `overridden` names the options that the caller sets itself.
    If epochs or steps is among them, both come back as None, since a run may be given only one of the two.

    `encoder` may be a pretrained model's folder beside the file. It may not be MODULE:FACTORY, since reading
    someone's settings must not run their code.
    """
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    hints = typing.get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind) if field.name not in ("config", "presets")]
    values: dict[str, object] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"{path}: [{key}] is a section, and options go at the top, outside any")
        if name not in names:
            close = difflib.get_close_matches(name, names, 1)
            advice = f"did you mean {close[0]}?" if close else "--help lists them"
            raise UsageError(f"{path}: there is no option {key!r}; {advice}")
        if name in values:
            raise UsageError(f"{path} gives {name} twice")
        values[name] = _converted(value, [*_alternatives(hints[name])], path, f"{path}: {key}")
    if isinstance(encoder := values.get("encoder"), str):
        if is_factory(encoder):
            raise UsageError(
                f"{path}: a file never makes hypdist import code; pass --encoder {encoder} yourself"
            )
        if is_model(encoder) and (path.parent / encoder).is_dir():
            values["encoder"] = str(path.parent / encoder)
    if "epochs" in overridden or "steps" in overridden:
        values |= {"epochs": None, "steps": None}
    return values


def _alternatives(hint: object) -> Iterator[object]:
    """The types in a hint, and the values of its literals."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType, typing.Literal):
        for one in typing.get_args(hint):
            yield from _alternatives(one)
    else:
        yield hint


def _converted(value: object, allowed: list[object], file: Path, where: str) -> object:
    """Checks a TOML value against its field's `allowed` types or literal values, and converts it to fit."""
    if choices := [one for one in allowed if not isinstance(one, type)]:
        require_choice(where, value, choices)
        return value
    if Path in allowed and isinstance(value, str):
        if value == "-" or "://" in value:
            return Path(value)
        path = file.parent / Path(value).expanduser()
        if "*" in value and not path.exists():
            # The value is a glob. Wildcards in the name of the file's folder must match only themselves.
            return Path(glob.escape(str(file.parent))) / Path(value).expanduser()
        return path
    if type(value) in allowed:
        return value
    if type(value) is int and float in allowed:
        return float(value)
    if value == _NONE and types.NoneType in allowed:
        return None
    expected = next((words for kind, words in _SPELLINGS.items() if kind in allowed), "a path in quotes")
    raise UsageError(f"{where} must be {expected}, not {value!r}")


def located(path: Path | str) -> str:
    """Makes a path or a glob absolute. A URL stays a URL, and "-" (standard input) stays "-".

    A path that does not exist is taken for a glob, so wildcards in the working folder's name are escaped.
    """
    if str(path) == "-" or address(path):
        return address(path) or "-"
    here = str(Path.cwd())
    return str(Path(here if Path(path).exists() else glob.escape(here)) / path)


def repeat_toml(values: Mapping[str, object]) -> str:
    """The text of a run's repeat.toml: these values, with `out` as the folder that holds the file."""
    table = {name: _NONE if value is None else value for name, value in values.items()}
    advice = "# To repeat this run: hypdist train --config THIS-FILE --out ANOTHER-FOLDER\n"
    return advice + tomli_w.dumps(table | {"out": "."})
