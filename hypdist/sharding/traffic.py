"""How much a compiled program communicates."""

from __future__ import annotations

import functools
import math
import re

from jax.stages import Compiled

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_CALLED = re.compile(r"(?:body|calls|to_apply)=%?([\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def collective_bytes(compiled: Compiled) -> int:
    """The summed size of every collective's result on one device, counting each turn of a loop."""
    found = _COMPUTATION.findall(compiled.as_text() or "")
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def total(name: str) -> int:
        arrays = re.findall(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(bodies[name])))
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays
        )
        for line in bodies[name].splitlines():
            trips = _TRIPS.search(line)
            size += (int(trips[1]) if trips else 1) * sum(map(total, _CALLED.findall(line)))
        return size

    return total(next(name for entry, name, _ in found if entry))
