"""What the processes of a job tell each other, and how they fail together.

It goes through the store of JAX's coordinator, and not through the devices. So it works before there is a
mesh, compiles nothing, and a process that waits can still hear of another's failure.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax._src.distributed import global_state  # JAX has no public way to its store. Orbax takes this one.

from hypdist.choices import Json
from hypdist.errors import DivergedError, PeerError, UsageError

Result = TypeVar("Result")

_GRACE_SECONDS = 3.0
"""How long a process has to notice another's failure by itself, before it is ended."""


_ERRORS: dict[str, type[Exception]] = {"usage": UsageError, "diverged": DivergedError, "other": PeerError}


def _store() -> Any:
    return global_state.client


class _Talk:
    """All processes count their exchanges alike. A failure ends the count, and a new talk begins another."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.rounds: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.watched = False

    def failure(self) -> Exception | None:
        reports = sorted(_store().key_value_dir_get(f"hypdist/{self.number}/failed/"))
        if not reports:
            return None
        kind, message = json.loads(reports[0][1])
        return _ERRORS[kind](message)


_talk = _Talk(0)
_leaving = threading.Lock()


def count() -> int:
    """Of the joined processes. Unlike `jax.process_count`, it does not start the devices."""
    return global_state.num_processes if global_state.client else 1


def index() -> int:
    """As `--process-id` gives it. On a TPU pod `jax.process_index` is another number."""
    return global_state.process_id


def is_leader() -> bool:
    """The first process writes the run folder's own files, and prints."""
    return index() == 0 if global_state.client else jax.process_index() == 0


def from_each(value: Json, among: Sequence[int] | None = None) -> list[Json]:
    """Every process's value, in order. All of them must ask, or all that are `among` these."""
    group = tuple(range(count()) if among is None else among)
    if len(group) <= 1:
        return [value]
    client, talk, pause = _store(), _talk, 0.001
    talk.rounds[group] += 1
    folder, turn = f"hypdist/{talk.number}/{hash(group)}", talk.rounds[group]
    client.key_value_set(f"{folder}/{turn}/{index()}", json.dumps(value))
    while len(found := client.key_value_dir_get(f"{folder}/{turn}/")) < len(group):
        if failure := talk.failure():
            raise failure
        time.sleep(pause := min(2 * pause, 0.1))
    client.key_value_delete(f"{folder}/{turn - 1}/{index()}")  # All have read it, as they have come here.
    values = {int(key.rpartition("/")[2]): json.loads(text) for key, text in found}
    return [values[member] for member in group]


def on_leader(function: Callable[[], Result]) -> Result:
    """The leader calls `function` while the rest wait. All get its JSON result, or its `UsageError`."""
    if count() == 1:
        return function()
    try:
        outcome: dict[str, object] = {"result": function() if is_leader() else None}
    except UsageError as error:
        outcome = {"error": str(error)}
    heard = from_each(outcome)[0]
    if "error" in heard:
        raise UsageError(heard["error"])
    return heard["result"]


def agree(facts: Mapping[str, object]) -> None:
    """Raises on every process, unless all have these same facts."""
    if count() == 1:
        return
    first, *others = from_each({name: str(value) for name, value in facts.items()})
    for number, other in enumerate(others, 1):
        differences = [
            f"{name}: process 0 has {first.get(name)}, and process {number} has {other.get(name)}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise UsageError(
                f"the processes differ in {'; in '.join(differences[:3])}. "
                "Give each the same files and options"
            )


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error inside the block, on any process, ends it on all, with that error's message.

    A process that is waiting for the others raises it. One that is busy or in a collective cannot, and exits.
    """
    global _talk
    if count() == 1 or _talk.watched:
        yield
        return
    _talk = talk = _Talk(_talk.number + 1)
    talk.watched, left = True, threading.Event()

    def watch() -> None:
        while not left.wait(1):
            if (failure := talk.failure()) and not left.wait(_GRACE_SECONDS):
                leave(f"error: {failure}", 2 if isinstance(failure, UsageError) else 1)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
        from_each(None)  # None has succeeded until all have.
    except Exception as error:
        kind = next((name for name, base in _ERRORS.items() if isinstance(error, base)), "other")
        if not (earlier := talk.failure()):
            cause = f"{type(error).__name__}: {error}" if kind == "other" else error
            report = json.dumps([kind, f"process {index()}, on {socket.gethostname()}: {cause}"])
            _store().key_value_set(f"hypdist/{talk.number}/failed/{index()}", report)
        elif kind == "other":  # Most likely a connection that the first failure broke.
            raise earlier from None
        raise
    finally:
        left.set()
        watcher.join()
        _talk = _Talk(talk.number + 1)


def leave(message: str, status: int) -> NoReturn:
    """Exits along with the others. Python's own way out would wait for collectives that will never end."""
    with _leaving:
        print(message, file=sys.stderr, flush=True)
        with contextlib.suppress(RuntimeError):
            _store().shutdown()  # A barrier. Without it JAX aborts those that are still there.
        time.sleep(0.5 * is_leader())  # The coordinator goes last.
        os._exit(status)
