"""Races compiled programs against each other, and prints the result as a Markdown table."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from tools.compiled import temporary_bytes


class Contender(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    carried: int = 0
    """How many leading arguments are donated, and replaced by the leading results."""
    mesh: Mesh | None = None


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def race(contenders: Mapping[str, Contender], rounds: int, deadline: float) -> dict[str, Cost]:
    """Each contender's median time and its temporaries. They take turns, so that all meet the same noise.

    One that cannot be compiled before `deadline`, or does not fit the device, is reported and left out.
    """
    programs: dict[str, Any] = {}
    arguments: dict[str, tuple[Any, ...]] = {}

    def run(name: str) -> float:
        start, carried = time.perf_counter(), contenders[name].carried
        results = jax.block_until_ready(programs[name](*arguments[name]))
        seconds = time.perf_counter() - start
        if carried:
            arguments[name] = (*results[:carried], *arguments[name][carried:])
        return seconds

    for name, (function, args, carried, mesh) in contenders.items():
        if time.monotonic() > deadline:
            print(f"Left out, for lack of time: {name}")
            continue
        try:
            with jax.set_mesh(mesh):
                programs[name] = jax.jit(function, donate_argnums=range(carried)).lower(*args).compile()
            arguments[name] = args
            run(name)
        except jax.errors.JaxRuntimeError as error:
            print(f"Left out: {name}: {str(error).splitlines()[0][:160]}")
            programs.pop(name, None)
    times: dict[str, list[float]] = {name: [] for name in programs}
    for seed in range(rounds):
        # In a fixed order, the same contender would always follow the one that frees the most memory.
        for name in random.Random(seed).sample(list(programs), len(programs)):
            times[name].append(run(name))
        if time.monotonic() > deadline:
            break
    return {
        name: Cost(statistics.median(times[name]), temporary_bytes(programs[name]) / 2**20)
        for name in programs
    }


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def print_costs(title: str, costs: Mapping[str, Cost], baselines: Sequence[str]) -> None:
    """Times, with their ratios to each of `baselines` that ran."""
    baselines = [name for name in baselines if name in costs]
    rows = (
        [
            name,
            f"{cost.seconds * 1e3:,.1f}",
            *(f"{cost.seconds / costs[baseline].seconds:.3f}" for baseline in baselines),
            f"{cost.mebibytes:,.1f}",
        ]
        for name, cost in costs.items()
    )
    print_table(title, ["", "ms", *(f"÷ {name}" for name in baselines), "temporaries, MiB"], rows)
