"""What a command sets for its whole process. In Python these choices are the user's own."""

from __future__ import annotations

import contextlib
from pathlib import Path

from hypdist.config.settings import Placement
from hypdist.errors import UsageError


def start(placement: Placement, cache: Path | None) -> None:
    """Call it before any JAX operation."""
    from hypdist.sharding.mesh import use_cpu_cores
    from hypdist.training.programs import keep_programs

    # Several processes may share their cores, and must agree on the devices that each has.
    if not (placement.simulate or placement.coordinator or placement.cluster):
        with contextlib.suppress(UsageError):  # A program that has used JAX calls the command.
            use_cpu_cores()
    keep_programs(cache)
