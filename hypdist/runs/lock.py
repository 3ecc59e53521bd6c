"""Keeps a second run out of a folder that is in use. A killed run leaves no lock to be removed by hand.

A file lock may work on one host only, or not at all. So there is also a lease: a file that its holder
rewrites at every heartbeat. A newcomer watches it for three heartbeats, and takes over if it has not changed.
No clocks are compared.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from hypdist.errors import UsageError
from hypdist.folders import this_machine
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import make_folder, names_in

BEAT_SECONDS = 5.0

_NO_FILE_LOCK = "nowhere"
"""What a lease has in place of a machine's name, if its holder has no file lock."""


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[str]:
    """Holds the folder for this run. Yields the lease's random token, for `require_shared`."""
    with contextlib.ExitStack() as stack:
        with folder.writing():
            make_folder(folder.path)
            here = this_machine() if folder.local and _file_lock(folder, stack) else _NO_FILE_LOCK
            lease = stack.enter_context(_Lease(folder, here))
        yield lease.token


def require_shared(folder: RunFolder, token: str) -> None:
    """Raises unless this process sees the leader's lease, which proves that they share the folder.

    It waits a while, as a network file system may be slow to show a new file.
    """
    deadline = time.monotonic() + 2 * BEAT_SECONDS
    while "lease" not in names_in(folder.path) or not (_read(folder) or "").startswith(token):
        if time.monotonic() > deadline:
            raise UsageError(
                f"{folder.path} here is not the folder that process 0 writes; all hosts must share --out"
            )
        time.sleep(0.2)


def _in_use(folder: RunFolder) -> UsageError:
    return UsageError(f"{folder.path} is in use by another run; stop that one, or choose another --out")


def _file_lock(folder: RunFolder, stack: contextlib.ExitStack) -> bool:
    """Takes the file lock until `stack` closes. False if the file system has no locks."""
    try:
        # The timeout lets a killed process exit. A soft lock is a mere file, and would outlive that process.
        stack.enter_context(filelock.FileLock(folder.path / "lock", timeout=2, fallback_to_soft=False))
    except filelock.Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _read(folder: RunFolder) -> str | None:
    try:
        return (folder.path / "lease").read_text()
    except FileNotFoundError:
        return None


class _Lease:
    """The file `lease`, which holds a token, a heartbeat count and `here`, and the thread that renews it.

    `here` names the machine on which the holder also has the file lock, or is `_NO_FILE_LOCK`.
    """

    def __init__(self, folder: RunFolder, here: str) -> None:
        self._folder, self._path, self._here = folder, folder.path / "lease", here
        self.token = uuid.uuid4().hex
        self._beats, self._done, self._renewing = itertools.count(), threading.Event(), threading.Lock()
        self._renewed, self._lost = time.monotonic(), False
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> _Lease:
        seen = _read(self._folder)
        if seen is not None and self._here != _NO_FILE_LOCK and seen.endswith(f" {self._here}"):
            # The lease's holder had the file lock on this machine. We have that lock now, so it is dead.
            self._write()
        elif seen is not None or not self._create():
            # Either there is a lease whose holder may be alive, so watch it for a heartbeat, or there is none
            # and this is a bucket, which cannot create one exclusively. Then write ours, and see if it stays.
            for _ in range(0 if seen is None else 15):  # Three heartbeats, with five looks in each.
                time.sleep(BEAT_SECONDS / 5)
                if _read(self._folder) not in (seen, None):
                    raise _in_use(self._folder)
            self._write()
            time.sleep(BEAT_SECONDS / 5)  # Of two that start together, the later writer stays.
            if not self._is_ours():
                raise _in_use(self._folder)
        self._folder.require_claim = self._require
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._folder.require_claim = lambda: None
        with contextlib.suppress(OSError):
            if self._is_ours():
                self._path.unlink()

    def _create(self) -> bool:
        """Creates the lease exclusively, which a disk can do even over a network. False for a bucket."""
        if self._folder.local:
            try:
                Path(self._path).touch(exist_ok=False)
            except FileExistsError:
                raise _in_use(self._folder) from None
            self._write()
        return self._folder.local

    def _write(self) -> None:
        text = f"{self.token} {next(self._beats):012} {self._here}"
        if self._folder.local and self._is_ours():
            # Overwritten in place, so that it is never empty, even on a full disk.
            with Path(self._path).open("r+", encoding="utf-8") as file:
                file.write(text)
        else:
            self._path.write_text(text)
        self._renewed = time.monotonic()

    def _is_ours(self) -> bool:
        return (_read(self._folder) or "").startswith(self.token)

    def _renew(self) -> None:
        with self._renewing, contextlib.suppress(OSError):  # The run's own writes report a lasting fault.
            self._lost = self._lost or not self._is_ours()
            if not self._lost:
                self._write()

    def _beat(self) -> None:
        while not self._done.wait(BEAT_SECONDS):
            self._renew()

    def _require(self) -> None:
        """Raises if the lease was lost, as it can be while this process is suspended or has no network.

        If the heartbeats are overdue, it reads the file now, and does not wait for the thread to notice.
        """
        if time.monotonic() - self._renewed > 2 * BEAT_SECONDS:
            self._renew()
        if self._lost:
            raise UsageError(f"another run has taken over {self._folder.path}, so this one stops")
