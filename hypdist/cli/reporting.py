"""How a command or a recipe ends when something is wrong."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from hypdist.errors import DivergedError, UsageError


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Exits with one line, and no traceback, for an error that the user can put right."""
    try:
        yield
    except (UsageError, DivergedError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print("interrupted; a train command resumes from its last checkpoint", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


@contextlib.contextmanager
def results() -> Iterator[Callable[[str], None]]:
    """Gives a function that writes lines to standard output, in UTF-8 under any locale, from the leader."""
    from hypdist.sharding.processes import is_leader

    def write(text: str) -> None:
        if is_leader():
            sys.stdout.buffer.write(f"{text}\n".encode())
            sys.stdout.buffer.flush()

    yield write
