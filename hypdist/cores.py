"""The processor's cores, as far as this process may use them."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

QUOTA = Path("/sys/fs/cgroup/cpu.max")
CPUINFO = Path("/proc/cpuinfo")


def usable_cores() -> int:
    """Those of its affinity, as SLURM and taskset give it, and within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
        quota, period = map(int, QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def _description() -> dict[str, str]:
    """What Linux says of the first core; elsewhere, nothing."""
    try:
        first = CPUINFO.read_text().partition("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def processor() -> str:
    """Its name. A virtual machine's is often vague, so the model's number follows."""
    facts = _description()
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (model {facts.get('model', 'unknown')})"


def has_bfloat16_units() -> bool:
    """Whether it multiplies bfloat16 in hardware, with AMX, AVX-512 BF16 or Arm's BF16."""
    facts = _description()
    features = (facts.get("flags") or facts.get("Features", "")).split()
    return not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(features)


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, in threads. Unlike an executor's own, it takes few items ahead, so memory stays bounded."""
    workers = usable_cores()
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
