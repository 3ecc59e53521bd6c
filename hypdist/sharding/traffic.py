"""How much a compiled program communicates."""

from __future__ import annotations

import functools
import math
import re

from jax.stages import Compiled

# These match the text of the compiled HLO.
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
"""Captures a computation's ENTRY mark (empty unless it is the main one), its name and its body."""
_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
"""Captures the type of a collective's result."""
_ARRAY = re.compile(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]")
"""Captures an array type's bits per entry (empty for `pred`, a boolean) and its shape."""
_CALLED = re.compile(r"(?:body|calls|to_apply)=%?([\w.-]+)")
"""Captures the name of a computation that an instruction calls, such as a loop's body."""
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
"""Captures a loop's number of iterations, where XLA knows it."""


def collective_bytes(compiled: Compiled) -> int:
    """The summed size of every collective's result on one device, counting each loop iteration."""
    computations = _COMPUTATION.findall(compiled.as_text() or "")
    bodies = {name: body for _, name, body in computations}

    @functools.cache
    def total(name: str) -> int:
        size = sum(map(_type_bytes, _COLLECTIVE.findall(bodies[name])))
        for line in bodies[name].splitlines():
            trips = _TRIPS.search(line)
            iterations = int(trips[1]) if trips else 1
            size += iterations * sum(total(called) for called in _CALLED.findall(line))
        return size

    return total(next(name for entry, name, _ in computations if entry))


def _type_bytes(hlo_type: str) -> int:
    """The size of an HLO type, such as `f32[8,16]` or a tuple of those."""
    size = 0
    for bits, shape in _ARRAY.findall(hlo_type):
        entries = math.prod(map(int, re.findall(r"\d+", shape)))
        entry_bytes = int(bits) // 8 if bits else 1
        size += entry_bytes * entries
    return size
