"""SIGTERM and Ctrl-C, put off until the run has been saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Gives the list of signals caught so far. A second Ctrl-C interrupts at once."""
    caught: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ending(number: int) -> BaseException:
    """What ends the program as that signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
