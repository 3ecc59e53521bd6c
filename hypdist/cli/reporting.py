"""How a command or a recipe prints its results and its errors.

`hypdist.sharding.peers` is looked up in `sys.modules`, because importing it would import JAX. If it is not
there, this process has joined no others.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from hypdist.errors import DivergedError, PeerError, UsageError, printable


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Exits with one line, and no traceback, for an error that the user can put right."""
    try:
        yield
    except (UsageError, DivergedError, PeerError) as error:
        message = printable(f"error: {error}")
        status = 2 if isinstance(error, UsageError) else 1
        if (peers := sys.modules.get("hypdist.sharding.peers")) and peers.count() > 1:
            peers.leave(message, status)  # Prints and exits, together with the other processes.
        print(message, file=sys.stderr)
        sys.exit(status)
    except KeyboardInterrupt:
        print("interrupted; a train command resumes from its last checkpoint", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        _discard_output()
        sys.exit(141)


def _discard_output() -> None:
    """Points standard output at /dev/null. Otherwise Python would flush it on exit, and fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def reserve_standard_output() -> None:
    """Keeps standard output for what Python prints, and sends what C code prints to standard error.

    Gloo, JAX's library for CPU collectives, prints on each new connection, which would mix with the results.
    """
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def write_result(text: str) -> None:
    """Prints `text` in UTF-8, whatever the locale. Of several processes, only the first (the leader) does."""
    if not (peers := sys.modules.get("hypdist.sharding.peers")) or peers.is_leader():
        try:
            sys.stdout.buffer.write(f"{printable(text)}\n".encode())
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            _discard_output()
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None
