"""Counts the machine instructions that a Mosaic GPU kernel runs for one tile, from its disassembly.

A tile's loop has rare branches: the mask, and the turns of a wait. So the count is that of the shortest way
round the loop that makes every product. It leaves out the warpgroup that only copies.
"""

from __future__ import annotations

import heapq
import re
from typing import NamedTuple

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(@!?U?P\w+ )?([A-Z0-9_]+)(\S*)\s*(.*)")
_PRODUCTS = ("HGMMA", "HMMA")


class Instruction(NamedTuple):
    name: str
    following: list[int]
    """The positions of those that may run next."""


def _parsed(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    lines: list[re.Match[str]] = []
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(lines)
        elif found := _INSTRUCTION.search(line):
            lines.append(found)

    instructions = []
    for position, found in enumerate(lines):
        guard, name, modifiers, operands = found.groups()
        jumps = [labels[label] for label in re.findall(r"\.L_x_\d+", operands)] if name == "BRA" else []
        always = not guard and not modifiers.startswith(".DIV") and not re.match(r"!?U?P\d", operands)
        ends = (name in ("BRA", "EXIT", "RET") and always) or position + 1 == len(lines)
        instructions.append(Instruction(name, jumps if ends else [*jumps, position + 1]))
    return instructions


def _shortest(code: list[Instruction], start: int, end: int) -> list[int]:
    """The positions that run after `start`, up to `end`."""
    previous: dict[int, int] = {}
    queue = [(1, position, start) for position in code[start].following]
    while end not in previous:
        length, position, before = heapq.heappop(queue)
        if position not in previous:
            previous[position] = before
            for following in code[position].following:
                heapq.heappush(queue, (length + 1, following, position))
    path = [end]
    while previous[path[-1]] != start:
        path.append(previous[path[-1]])
    return path[::-1]


def tile_instructions(listing: str) -> list[str]:
    """The names of those that a thread runs for one tile, which must take one step, as a narrow one does."""
    code = _parsed(listing)
    products = [position for position, one in enumerate(code) if one.name in _PRODUCTS]
    legs = zip(products, [*products[1:], products[0]], strict=True)
    return [code[position].name for start, end in legs for position in _shortest(code, start, end)]
