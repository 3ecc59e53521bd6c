"""How a command or a recipe ends when something is wrong."""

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
        message, status = printable(f"error: {error}"), 2 if isinstance(error, UsageError) else 1
        if (peers := sys.modules.get("hypdist.sharding.peers")) and peers.count() > 1:
            peers.leave(message, status)
        print(message, file=sys.stderr)
        sys.exit(status)
    except KeyboardInterrupt:
        print("interrupted; a train command resumes from its last checkpoint", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        _discard_output()
        sys.exit(141)


def _discard_output() -> None:
    """Python would try again to write what is left of it, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def reserve_standard_output() -> None:
    """Sends to standard error what libraries print from C, as Gloo does on each new connection."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def write_result(text: str) -> None:
    """A line of standard output, from the leader alone, and in UTF-8 under any locale."""
    if not (peers := sys.modules.get("hypdist.sharding.peers")) or peers.is_leader():
        try:
            sys.stdout.buffer.write(f"{printable(text)}\n".encode())
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            _discard_output()
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None
