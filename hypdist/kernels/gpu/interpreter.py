"""Runs the Mosaic GPU kernels where there is no GPU."""

from __future__ import annotations

import functools
import threading
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.private_apis import wrap_gpu_interpreter


class _InTurns(plgpu.InterpretGPUParams):
    """Marks a launch whose devices run one at a time. They must not wait for each other inside the kernel."""


@functools.cache
def parameters() -> object:
    """The value for a kernel's `interpret` argument. It turns on race detection.

    Up to JAX 0.12.1, each device under `shard_map` resets the interpreter's state for all of them. So in our
    launches, and in nobody else's, the devices take turns.
    """
    wrap_gpu_interpreter(_take_turn, _pass_turn)
    return _InTurns(detect_races=True)


def _take_turn(launch: object, memory: Any) -> None:
    """Waits for a lock that is kept on the interpreter's shared `memory`, or raises if a device fails."""
    if isinstance(launch, _InTurns):
        while not vars(memory).setdefault("turn", threading.Lock()).acquire(timeout=1):
            memory.check_failed()


def _pass_turn(memory: Any) -> None:
    if turn := getattr(memory, "turn", None):
        turn.release()
