"""Compiled programs: made while other work goes on, and kept for the next command."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

import jax

from hypdist.folders import default_cache

_MOST_BYTES = 2**30


def keep_programs(cache: Path | None) -> None:
    """Turns on JAX's persistent cache, unless the user has set it up, in a folder that only they can write.

    A program is machine code, so it is never taken from a run folder or from another user.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or not hasattr(os, "getuid"):
        return
    folder = (cache or default_cache()) / f"programs-{os.getuid()}"
    with contextlib.suppress(OSError):  # The command then merely compiles again.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder.absolute()))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


class Ahead(contextlib.ExitStack):
    """Compiles in background threads, so that a later call of the jitted function finds its program cached.

    With several processes it does nothing: on GPUs they tune kernels together, so must compile in one order.
    """

    def compile(self, traced: jax.stages.Traced) -> None:
        if jax.process_count() == 1:
            lowered = traced.lower()

            def compile() -> None:
                with contextlib.suppress(Exception):  # That call meets the fault again, and reports it.
                    lowered.compile()

            (thread := threading.Thread(target=compile)).start()
            self.callback(thread.join)

    def wait(self) -> None:
        """Until all are compiled. A call that came sooner would compile its program a second time."""
        self.close()
