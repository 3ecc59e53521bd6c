"""What the processes of a job tell each other, and how they fail together.

Messages go through the key-value store of JAX's coordinator (a service in process 0), not through the
devices. So they need no mesh and no compiling, and a process that waits can still hear of another's failure.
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

from hypdist.choices import Json
from hypdist.errors import DivergedError, PeerError, UsageError
from hypdist.private_apis import distributed_state

Result = TypeVar("Result")

_STATE = distributed_state()
"""JAX's record of the job. Its `client` is None until `jax.distributed.initialize` has run."""

_GRACE_SECONDS = 3.0
"""How long a process has to notice another's failure by itself, before it is ended."""


_ERRORS: dict[str, type[Exception]] = {"usage": UsageError, "diverged": DivergedError, "other": PeerError}
"""The exception that the other processes raise, for each kind of reported failure."""


def _store() -> Any:
    """The client of the coordinator's key-value store."""
    return _STATE.client


class _Channel:
    """A key prefix in the coordinator's store, for `all_gather`'s values and for reports of failure.

    Each process counts its calls of `all_gather`, and calls with the same count exchange values. A failure
    leaves the counts out of step, so `fail_together` opens a new channel on entry and on exit.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.rounds: collections.Counter[tuple[int, ...]] = collections.Counter()
        """How many times this process has called `all_gather`, for each group of processes."""
        self.watched = False
        """Whether this is the channel of a `fail_together` block, whose thread polls it for failures."""

    def failure(self) -> Exception | None:
        """The error that some process has reported on this channel, if any."""
        reports = sorted(_store().key_value_dir_get(f"hypdist/{self.number}/failed/"))
        if not reports:
            return None
        kind, message = json.loads(reports[0][1])
        return _ERRORS[kind](message)


_channel = _Channel(0)
_leaving = threading.Lock()
"""Lets only one thread, the main one or the watcher of `fail_together`, run `leave`."""


def count() -> int:
    """The number of processes in the job. Unlike `jax.process_count`, it does not start the devices."""
    return _STATE.num_processes if _STATE.client else 1


def index() -> int:
    """This process's number, as `--process-id` gives it. On a TPU pod `jax.process_index` differs."""
    return _STATE.process_id


def is_leader() -> bool:
    """Whether this is the first process, which writes the run folder's own files and prints."""
    return index() == 0 if _STATE.client else jax.process_index() == 0


def all_gather(value: Json, among: Sequence[int] | None = None) -> list[Json]:
    """Gathers a JSON value from each of the processes `among`, by default all, in that order.

    Every one of those processes must call it.
    """
    group = tuple(range(count()) if among is None else among)
    if len(group) <= 1:
        return [value]
    client = _store()
    channel = _channel
    channel.rounds[group] += 1
    turn = channel.rounds[group]
    folder = f"hypdist/{channel.number}/{hash(group)}"
    client.key_value_set(f"{folder}/{turn}/{index()}", json.dumps(value))
    pause = 0.001
    while len(found := client.key_value_dir_get(f"{folder}/{turn}/")) < len(group):
        if failure := channel.failure():
            raise failure
        pause = min(2 * pause, 0.1)
        time.sleep(pause)
    # Every process has written this turn's value, so all have finished reading the previous turn's.
    client.key_value_delete(f"{folder}/{turn - 1}/{index()}")
    values = {int(key.rpartition("/")[2]): json.loads(text) for key, text in found}
    return [values[member] for member in group]


def on_leader(function: Callable[[], Result]) -> Result:
    """Calls `function` on the leader while the rest wait. All get its JSON result, or its `UsageError`."""
    if count() == 1:
        return function()
    try:
        outcome: dict[str, object] = {"result": function() if is_leader() else None}
    except UsageError as error:
        outcome = {"error": str(error)}
    leader_outcome = all_gather(outcome)[0]
    if "error" in leader_outcome:
        raise UsageError(leader_outcome["error"])
    return leader_outcome["result"]


def require_same(facts: Mapping[str, object]) -> None:
    """Checks that all processes have the same facts. If they differ, it raises on every process."""
    if count() == 1:
        return
    first, *others = all_gather({name: str(value) for name, value in facts.items()})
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
def fail_together() -> Iterator[None]:
    """A context in which an error on any process makes all of them fail, with that error's message.

    A process that is waiting in `all_gather` raises the error. One that is busy or in a device collective
    cannot, so after a grace period a background thread prints the message and ends the process.
    """
    global _channel
    if count() == 1 or _channel.watched:
        yield
        return
    _channel = channel = _Channel(_channel.number + 1)
    channel.watched = True
    block_ended = threading.Event()

    def watch() -> None:
        while not block_ended.wait(timeout=1):
            failure = channel.failure()
            if failure and not block_ended.wait(timeout=_GRACE_SECONDS):
                leave(f"error: {failure}", status=2 if isinstance(failure, UsageError) else 1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        all_gather(None)  # A barrier: no process has succeeded until all have.
    except Exception as error:
        kind = next((name for name, base in _ERRORS.items() if isinstance(error, base)), "other")
        earlier = channel.failure()
        if not earlier:
            cause = f"{type(error).__name__}: {error}" if kind == "other" else error
            report = json.dumps([kind, f"process {index()}, on {socket.gethostname()}: {cause}"])
            _store().key_value_set(f"hypdist/{channel.number}/failed/{index()}", report)
        elif kind == "other":  # Most likely a connection that the first failure broke.
            raise earlier from None
        raise
    finally:
        block_ended.set()
        watcher.join()
        _channel = _Channel(channel.number + 1)


def leave(message: str, status: int) -> NoReturn:
    """Prints `message`, waits for the other processes to shut down too, and exits with `status`.

    It uses `os._exit`, because a normal exit would wait for collectives that will never finish.
    """
    with _leaving:
        print(message, file=sys.stderr, flush=True)
        with contextlib.suppress(RuntimeError):
            _store().shutdown()  # A barrier. Without it JAX aborts those that are still there.
        if is_leader():  # It hosts the coordinator, which must exit last.
            time.sleep(0.5)
        os._exit(status)
