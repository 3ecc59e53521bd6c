"""Reading a model's JSON and text files, and refusing a setting in them that hypdist cannot honour."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from hypdist.choices import Json
from hypdist.errors import UsageError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


class ConfigFile(dict[str, Json]):
    """The settings in one of a model's files, with the path for its errors to name."""

    def __init__(self, path: Path, settings: Mapping[str, Json]) -> None:
        super().__init__(settings)
        self.path = path

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> ConfigFile:
        settings = {} if optional and not path.exists() else read_json(path)
        if not isinstance(settings, dict):
            raise UsageError(f"cannot read {path}: it is not a JSON object")
        return cls(path, settings)

    def __missing__(self, key: str) -> NoReturn:
        raise UsageError(f"{self.path} is damaged or incomplete: it lacks {key}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise UsageError(f"{self.path} sets {key} to {json.dumps(self.get(key))[:100]}, but {reason}")

    def require_unset(self, reasons: Mapping[str, str]) -> None:
        """Each of these keys must be absent, null, false or empty."""
        for key, reason in reasons.items():
            if self.get(key):
                self.refuse(key, reason)

    def require_value(self, key: str, value: Json, reason: str) -> None:
        """The key must be absent, null or this value."""
        if self.get(key) not in (None, value):
            self.refuse(key, reason)

    def count(self, key: str, default: int | None = None) -> int:
        """A setting that must be a positive whole number."""
        value = self[key] if default is None else self.get(key, default)
        if not isinstance(value, int) or value < 1:
            self.refuse(key, "it must be a positive whole number")
        return value
