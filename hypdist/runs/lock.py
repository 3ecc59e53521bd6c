"""Keeps a second run out of a folder that is in use, in ways that end with the process that holds it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from hypdist.errors import UsageError
from hypdist.runs.folder import RunFolder

BEAT_SECONDS = 5.0


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The system's file lock where there is one, and a lease elsewhere: in buckets, and on some Lustre."""
    with contextlib.ExitStack() as stack:
        with folder.writing():
            folder.path.mkdir(parents=True, exist_ok=True)
            if not (folder.local and _file_lock(folder, stack)):
                stack.enter_context(_lease(folder))
        yield


def _in_use(folder: RunFolder) -> UsageError:
    return UsageError(f"{folder.path} is in use by another run; stop that one, or choose another --out")


def _file_lock(folder: RunFolder, stack: contextlib.ExitStack) -> bool:
    try:
        # A killed process may take a moment to go. A soft lock would outlive it.
        stack.enter_context(filelock.FileLock(folder.path / "lock", timeout=2, fallback_to_soft=False))
    except filelock.Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        return False
    return True


@contextlib.contextmanager
def _lease(folder: RunFolder) -> Iterator[None]:
    """The holder keeps changing a file. A newcomer watches it for three beats, so no clocks are compared."""
    path, token, done = folder.path / "lease", uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return path.read_text() if path.exists() else "free"

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):  # The run's own writes report a lasting fault.
                path.write_text(f"{token} {count}")
            if done.wait(BEAT_SECONDS):
                return

    if (seen := read()) != "free":
        time.sleep(3 * BEAT_SECONDS)
        if read() not in (seen, "free"):
            raise _in_use(folder)
    path.write_text(token)
    time.sleep(BEAT_SECONDS / 5)  # Of two that start together, the later writer stays.
    if read() != token:
        raise _in_use(folder)
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)
