"""The errors that a user can put right. The command prints them as one line, without a traceback."""

import importlib
import re
from collections.abc import Collection
from types import ModuleType

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With JSON's escapes for what a terminal would obey and not show, and for bytes that are not UTF-8."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class UsageError(ValueError):
    """A bad argument, file or setting. The message gives the value and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__()).replace("\n", "\\n")  # It may quote a label or a file's name.


class DivergedError(FloatingPointError):
    """Training produced a loss or a weight that is not finite."""


class PeerError(RuntimeError):
    """Another process failed, with an error of neither kind above."""


def require_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f'this needs {module}; install hypdist\'s extra: pip install ".[{extra}]"') from None


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_positive(**values: float | None) -> None:
    """Each value is finite and above zero, or None."""
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise UsageError(f"{name} must be a positive number, not {value}")


def require_fraction(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise UsageError(f"{name} must be at least 0 and below 1, not {value}")


def mesh_shape(text: str) -> tuple[int, int]:
    """Of a mesh that is given as DATAxMODEL."""
    if not (shape := re.fullmatch(r"(\d+)[xX×](\d+)", text)):
        raise UsageError(f"mesh must look like 2x4 (data x model), not {text!r}")
    return int(shape[1]), int(shape[2])
