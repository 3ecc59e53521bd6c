"""The one place where autotuning reads the time."""

from __future__ import annotations

import time
from collections.abc import Callable

import jax


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started
