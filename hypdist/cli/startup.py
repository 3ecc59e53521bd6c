"""Process-wide setup for a command. The Python API leaves these choices to the calling program."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from hypdist.cli.reporting import reserve_standard_output
from hypdist.config.settings import Placement
from hypdist.errors import UsageError
from hypdist.folders import require_disk


@contextlib.contextmanager
def joined(placement: Placement) -> Iterator[None]:
    """A context in which this process has joined the job's other processes, if there are any.

    They must all run the same command, and an error in one makes all of them fail.
    """
    several = placement.coordinator or placement.cluster
    if not (several or "jax" in sys.modules):  # A command that is on its own may never need JAX.
        placement.join()  # With no others to join, this only checks the options.
        yield
        return

    from hypdist.sharding import peers

    if several:
        reserve_standard_output()
    placement.join()
    with peers.fail_together():
        peers.require_same({"the command": type(placement).__name__.lower()})
        yield


def import_trainer() -> None:
    """Imports `hypdist.trainer` with garbage collection paused, and exempts all objects so far from it.

    Modules live as long as the process. Searching their objects for cycles, again and again and once more
    at exit, would cost a short job more than a second.
    """
    if "hypdist.trainer" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("hypdist.trainer")
        gc.freeze()
    finally:
        gc.enable()


def start(placement: Placement, cache: Path | None) -> None:
    """Sets up JAX's CPU devices and its compilation cache. Call it before any JAX operation."""
    from hypdist.sharding.mesh import use_cpu_cores
    from hypdist.training.programs import keep_programs

    require_disk(cache, "--cache")
    # One CPU device for each core suits only a lone process: several may share their cores, and must agree
    # on how many devices each has. --simulate sets that number itself.
    if not (placement.simulate or placement.coordinator or placement.cluster):
        with contextlib.suppress(UsageError):  # Too late if the calling program has started JAX already.
            use_cpu_cores()
    keep_programs(cache)
