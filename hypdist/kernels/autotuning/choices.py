"""What autotuning decides, and the context in which a caller hears of it or dictates it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from hypdist.choices import Json
from hypdist.kernels.blocks import Shape


class Choice(NamedTuple):
    """The backend and tile that "auto" picked, and why."""

    implementation: str
    tile: Shape | None
    """None for the backend's default."""
    reason: str
    seconds_a_logit: float | None = None
    """The measured time per logit. Only a CPU's choice has one."""

    def __str__(self) -> str:
        where = "XLA" if self.implementation == "xla" else "the fused kernel"
        tile = f", in tiles of {self.tile.rows:,} × {self.tile.classes:,}" if self.tile else ""
        return f"runs on {where}{tile}: {self.reason}"

    def to_json(self) -> dict[str, Json]:
        return {"implementation": self.implementation, "tile": self.tile and list(self.tile)}

    @classmethod
    def from_json(cls, stored: dict[str, Json], reason: str) -> Self:
        tile = stored.get("tile")
        return cls(str(stored["implementation"]), Shape(*map(int, tile)) if tile else None, reason)


@dataclasses.dataclass
class Autotuner:
    """Settings for autotuning, and its result.

    Inside `with autotuner.active():`, every loss that is traced with "auto" uses the same `choice`.
    """

    cache: Path | None = None
    """Where choices are remembered, if not in the user's cache folder."""
    choice: Choice | None = None
    """Unless it is given, the first loss sets it."""
    afresh: bool = False
    """Whether to measure again what is remembered."""
    settle: Callable[[], None] = lambda: None
    """Is called before anything is timed, and returns once the process's other work has ended."""

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)


_active: contextvars.ContextVar[Autotuner | None] = contextvars.ContextVar("autotuner", default=None)
_logged: set[str] = set()


def active_autotuner() -> Autotuner | None:
    return _active.get()


def log_once(message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        logging.getLogger("hypdist").info("%s", message)
