"""Runs the Mosaic GPU kernels where there is no GPU."""

from __future__ import annotations

import functools
import importlib
import threading
from typing import Any

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu


class _InTurns(plgpu.InterpretGPUParams):
    """For a kernel whose devices do not talk to each other."""


@functools.cache
def parameters() -> object:
    """For `interpret=`, with race detection.

    Up to JAX 0.12.1, each device under `shard_map` resets the interpreter's state for all of them. So in our
    launches, and in nobody else's, the devices take turns.
    """
    callbacks: Any = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    begin, end = callbacks._initialize_shared_memory, callbacks._clean_up_shared_memory

    def take_turn(**arguments: object) -> object:
        token = begin(**arguments)
        if isinstance(arguments["interpret_params"], _InTurns):
            memory = callbacks._get_shared_memory()
            while not vars(memory).setdefault("turn", threading.Lock()).acquire(timeout=1):
                memory.check_failed()
        return token

    def pass_turn(token: Array) -> Array:
        if turn := getattr(callbacks._get_shared_memory(), "turn", None):
            turn.release()
        return end(token)

    callbacks._initialize_shared_memory, callbacks._clean_up_shared_memory = take_turn, pass_turn
    return _InTurns(detect_races=True)
