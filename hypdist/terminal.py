"""What the user sees while waiting."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from hypdist.errors import printable

_PLAIN_LINE_SECONDS = 10

_warned: set[str] = set()


def console() -> Console:
    """Standard error, printing text as it is."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def tell(text: str) -> None:
    """On standard error. The text may quote labels and names of files."""
    console().print(printable(text))


def warn(text: str) -> None:
    """Once, however many chunks or evaluations meet the same thing."""
    if text not in _warned:
        _warned.add(text)
        tell(f"warning: {text}")


@contextlib.contextmanager
def progress(
    total: int | None, start: int = 0, *, at_once: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of (count done, status): a bar on a terminal, and a line now and then in a log."""
    out = console()
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(),
        console=out,
        disable=not out.is_terminal,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("starting", total=total, completed=start)
    printed = -float("inf") if at_once else time.monotonic()

    def update(done: int, status: str) -> None:
        nonlocal printed
        bar.update(task, completed=done, description=printable(status))
        if not out.is_terminal and time.monotonic() - printed > _PLAIN_LINE_SECONDS:
            left = bar.tasks[0].time_remaining
            tell(status + (f"  {left:.0f} s left" if left else ""))
            printed = time.monotonic()

    with bar if out.is_terminal else contextlib.nullcontext():
        yield update
