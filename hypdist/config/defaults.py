"""Defaults that `Config` can tell from values that the user gave.

`Config` has always shown a value for a setting that is left open, and `dataclasses.replace(config, dim=64)`
has always fixed it, even at the value shown. Only the value itself can carry that difference through
`replace`, so a default is an ordinary number or text with a mark. Where marks are lost, as in JSON,
`Config.left_open` names them. No mark reaches a spec.
"""

from __future__ import annotations

from typing import TypeVar, cast

Plain = TypeVar("Plain", int, float, str)


class _Mark:
    adapts: bool


class _Int(_Mark, int): ...


class _Float(_Mark, float): ...


class _Str(_Mark, str): ...


_MARKS: dict[type, type] = {int: _Int, float: _Float, str: _Str}


def adaptive(value: Plain) -> Plain:
    """Gives way to what a resumed run chose, to the run that it starts from, and to what suits the data."""
    return _marked(value, adapts=True)


def preset(value: Plain) -> Plain:
    """A recipe's default, which gives way only to what a resumed run chose."""
    return _marked(value, adapts=False)


def _marked(value: Plain, adapts: bool) -> Plain:
    mark = _MARKS[type(bare := unmarked(value))](bare)
    mark.adapts = adapts
    return mark


def is_default(value: object) -> bool:
    return isinstance(value, _Mark)


def is_adaptive(value: object) -> bool:
    return isinstance(value, _Mark) and value.adapts


Some = TypeVar("Some")


def unmarked(value: Some) -> Some:
    """As one of Python's own types, which a NumPy scalar is not either."""
    if isinstance(value, _Mark):
        return type(value).__bases__[1](value)
    if getattr(value, "shape", None) != ():
        return value
    item = value.item()  # type: ignore[attr-defined]
    return cast(Some, float(str(value)) if isinstance(item, float) else item)  # float32's 0.1 stays 0.1.


class Marked(tuple[str, ...]):
    """Names that were read off the marks. Beside marks that have changed since, they are out of date."""
