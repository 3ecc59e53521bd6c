"""Counts the bytes that a program compiled for a GPU reads from and writes to the device's memory.

Each kernel reads its operands once and writes its results once, at each turn of a loop. Of an array that it
only slices, gathers from or updates in place, just that part counts. What a kernel reads a second time is
taken to come from the cache.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
"""Which operand is written into the first."""


class _Instruction(NamedTuple):
    size: int
    kind: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        (value,) = re.findall(pattern, self.attributes)
        return value


_Computation = dict[str, _Instruction]


def bytes_moved(hlo: str) -> int:
    found = _COMPUTATION.findall(hlo)
    computations = {name: _parsed(body) for _, name, body in found}

    @functools.cache
    def total(name: str) -> int:
        moved, body = 0, computations[name]
        for key, one in body.items():
            if one.kind == "while":
                trips = int(one.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
                moved += trips * total(one.attribute(r"body=%([\w.-]+)"))
            elif one.kind == "fusion":
                moved += _of_kernel(computations[one.attribute(r"calls=%([\w.-]+)")])
            elif one.kind in ("conditional", "call"):
                raise NotImplementedError(f"cannot count a {one.kind}")
            elif one.kind not in _FREE:
                operands = {name: body[name]._replace(kind="parameter", operands=[]) for name in one.operands}
                moved += _of_kernel(operands | {key: one})
        return moved

    return total(next(name for entry, name, _ in found if entry))


def _parsed(body: str) -> _Computation:
    def size(shapes: str) -> int:
        arrays = re.findall(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]", shapes)
        return (
            sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays) // 8
        )

    return {
        name: _Instruction(size(shapes), kind, re.findall(r"%([\w.-]+)", operands), attributes)
        for name, shapes, kind, operands, attributes in _INSTRUCTION.findall(body)
    }


def _of_kernel(body: _Computation) -> int:
    root = [*body][-1]

    def read(name: str) -> int:
        parts = [body[name].size] * (name == root)
        for key, user in body.items():
            for place in (place for place, operand in enumerate(user.operands) if operand == name):
                if user.kind == "bitcast":
                    parts.append(read(key))
                elif place == 0 and user.kind in _SLICES:
                    parts.append(user.size)
                elif place == 0 and user.kind in _UPDATES:
                    parts.append(written(key) if user.kind == "scatter" else 0)
                else:
                    parts.append(body[name].size)
        return min(sum(parts), body[name].size)

    def written(name: str) -> int:
        one = body[name]
        if one.kind in ("tuple", "bitcast"):
            return sum(map(written, one.operands))
        return body[one.operands[_UPDATES[one.kind]]].size if one.kind in _UPDATES else one.size

    return written(root) + sum(read(name) for name, one in body.items() if one.kind == "parameter")
