"""Checks every backend on the device at hand, then times the heads. It prints Markdown.

    python -m tools.benchmark [--plot docs/scaling.png]

It needs only jax, flax and optax; hyperbolix joins in if it is installed, and --plot needs matplotlib.
The last two sections, compiled and jobs, are tools.cards and tools.jobs with their defaults.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import get_args

import jax
import numpy as np
import optax

if not __package__:  # Run as a script.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hypdist
from hypdist.choices import Precision
from hypdist.errors import UsageError
from hypdist.heads.hyperplane import ClampedHead
from hypdist.kernels import selection
from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula
from hypdist.kernels.workload import Device, Workload
from hypdist.model.kinds import HEADS
from hypdist.sharding.cards import compile_only_devices
from hypdist.sharding.mesh import with_auto_axes
from tools import accuracy
from tools.contenders import Problem
from tools.timing import Contender, Cost, print_costs, print_table, race

SECTIONS = (
    *("check", "heads", "precision", "small", "step", "tiles", "scaling", "top-k", "label-ranks"),
    *("optimizer", "peers", "busemann", "traffic", "compiled", "jobs", "encoder"),
)
DEFAULT = "hyperboloid-busemann"
DENSE = "dense"
SCALED = ("poincare", "hyperboloid", "fgg", "hyperboloid-busemann")
PEERS = ("poincare", "poincare-busemann", "hyperboloid-busemann")

TILES = {
    ("cpu", "xla"): [(256, 144), (256, 272), (256, 528), (256, 1040), (256, 2064), (256, 8208)],
    ("gpu", "xla"): [(4096, 1024), (4096, 4096), (4096, 16384)],
    ("tpu", "xla"): [(4096, 1024), (4096, 4096), (4096, 16384)],
}


@dataclasses.dataclass
class Benchmark:
    problems: list[Problem]
    implementations: list[str]
    rounds: int
    deadline: float

    @property
    def problem(self) -> Problem:
        return self.problems[0]

    def report(self, title: str, contenders: Mapping[str, Contender], *baselines: str) -> dict[str, Cost]:
        costs = race(contenders, self.rounds, self.deadline)
        print_costs(title, costs, baselines)
        return costs

    def streamed(self, problem: Problem, name: str, clamp: bool = False) -> dict[str, Contender]:
        head, label = problem.head(name, clamp), f"{name}, clamp on" if clamp else name
        return {
            label + ("" if implementation == "auto" else f" ({implementation})"): problem.streamed(
                head, implementation=implementation
            )
            for implementation in self.implementations
        }

    def sharded(
        self, problem: Problem, make: Callable[[Problem], dict[str, Contender]]
    ) -> dict[str, Contender]:
        """What `make` gives, with the classes split over all the devices."""
        with jax.set_mesh(mesh := with_auto_axes(hypdist.make_mesh())):
            made = make(dataclasses.replace(problem))
        label = f", {mesh.size} devices" if mesh.size > 1 else ""
        return {name + label: contender._replace(mesh=mesh) for name, contender in made.items()}

    def unclamped(self, problem: Problem) -> dict[str, Contender]:
        contenders = {DENSE: problem.dense()}
        for name in HEADS:
            contenders |= self.streamed(problem, name)
        return contenders

    def heads(self) -> None:
        for problem in self.problems:
            contenders = self.unclamped(problem) | {"three bare products": problem.bare_products()}
            contenders |= problem.hyperbolix("poincare-pp")
            for name in HEADS:
                if issubclass(HEADS[name].module, ClampedHead) and problem is self.problem:
                    contenders |= self.streamed(problem, name, clamp=True)
            if jax.device_count() > 1:
                contenders |= self.sharded(problem, self.unclamped)
            self.report(f"Loss and gradients: {problem}", contenders, DENSE, "hyperbolix poincare-pp")

    def precision(self) -> None:
        """What a processor's bfloat16 units give, to us and to a dense head."""

        def both(problem: Problem) -> dict[str, Contender]:
            kind = "float32" if problem.precision == "highest" else problem.precision
            return {
                f"{DENSE}, {kind}": problem.dense(),
                f"{DEFAULT}, {kind}": problem.streamed(problem.head(DEFAULT)),
            }

        exact, narrow = (
            dataclasses.replace(self.problem, precision=kind) for kind in ("highest", "bfloat16")
        )
        contenders = {DENSE: exact.dense()} | self.sharded(exact, both) | self.sharded(narrow, both)
        self.report(f"Loss and gradients by precision: {exact}", contenders, DENSE)

    def small(self) -> None:
        problem = dataclasses.replace(self.problem, classes=max(1, self.problem.classes // 8))
        contenders = {DENSE: problem.dense()} | self.sharded(problem, self.unclamped)
        self.report(f"Loss and gradients: {problem}", contenders, DENSE)

    @property
    def large(self) -> Problem:
        classes = self.problem.classes
        return dataclasses.replace(self.problem, classes=max(classes, min(8 * classes, 2**20)))

    def step(self) -> None:
        def dense(problem: Problem) -> dict[str, Contender]:
            return {DENSE: problem.whole_step(problem.dense(), optax.adam(1e-3))}

        def steps(problem: Problem) -> dict[str, Contender]:
            loss = problem.streamed(problem.head(DEFAULT))
            return dense(problem) | {
                "two stages": problem.whole_step(loss, hypdist.riemannian_adam(1e-3)),
                "fused": problem.fused_step(DEFAULT),
                "fused, binary loss": problem.fused_step(DEFAULT, "binary"),
                "fused, poincare": problem.fused_step("poincare"),
            }

        contenders = dense(self.large) | self.sharded(self.large, steps)
        self.report(f"A whole step with Adam, {DEFAULT} head: {self.large}", contenders, DENSE)

    def tiles(self) -> None:
        head = self.problem.head("hyperboloid")
        contenders = {"default": self.problem.streamed(head)}
        device, problem = Device.of(jax.sharding.get_abstract_mesh()), self.problem
        tiles: list[tuple[str, tuple[int, int]]] = [("xla", tile) for tile in TILES[device.platform, "xla"]]
        if "pallas" in self.implementations:
            work, formula = Shape(problem.batch, problem.classes), Formula(head.link, problem.precision)
            with contextlib.suppress(selection.Unavailable):
                job = Workload(device, work, problem.dim, formula, np.dtype("float32"))
                tiles += [(kernel.name, kernel.tile) for kernel in selection.kernels("pallas", job, None)]
        for name, tile in tiles:
            contenders[f"{name} {tile[0]} × {tile[1]}"] = problem.streamed(
                head, implementation=name, tile=tile
            )
        self.report(f"Tiles of rows × classes, hyperboloid head: {self.problem}", contenders, "default")

    def scaling(self) -> dict[str, dict[int, Cost]]:
        """Every class count is in one race, so that ratios across counts mean something."""
        classes = self.problem.classes
        entries: dict[str, tuple[str, int, Contender]] = {}
        for count in (max(1, classes // 8), classes, classes * 10):
            problem = dataclasses.replace(self.problem, classes=count)
            contenders = {DENSE: problem.dense()}
            for name in SCALED:
                contenders |= self.streamed(problem, name)
            entries |= {
                f"{name}, {count:,}": (name, count, contender) for name, contender in contenders.items()
            }
        costs = race({label: entry[2] for label, entry in entries.items()}, self.rounds, self.deadline)
        curves: dict[str, dict[int, Cost]] = {}
        for label, cost in costs.items():
            curves.setdefault(entries[label][0], {})[entries[label][1]] = cost
        rows = (
            [
                name,
                f"{count:,}",
                f"{cost.seconds * 1e3:,.1f}",
                f"{cost.seconds / curve[classes].seconds:.2f}",
                f"{cost.mebibytes:,.1f}",
            ]
            for name, curve in curves.items()
            if classes in curve
            for count, cost in curve.items()
        )
        print_table(
            "Loss and gradients by class count",
            ["", "classes", "ms", f"÷ at {classes:,}", "temporaries, MiB"],
            rows,
        )
        return curves

    def top_k(self) -> None:
        contenders = {DENSE: self.problem.dense_top_k(10)}
        contenders |= {name: self.problem.top_k(self.problem.head(name), 10) for name in HEADS}
        for implementation in self.implementations if len(self.implementations) > 1 else ():
            head = self.problem.head(DEFAULT)
            contenders[f"{DEFAULT} ({implementation})"] = self.problem.top_k(
                head, 10, implementation=implementation
            )
        contenders["poincare, clamp on"] = self.problem.top_k(self.problem.head("poincare", clamp=True), 10)
        self.report(f"top_k with k = 10: {self.problem}", contenders, DENSE)

    def label_ranks(self) -> None:
        problem = self.problem
        seen = np.random.default_rng(0).integers(problem.classes, size=(problem.batch, 200))
        for name in (DEFAULT, "linear"):
            head = problem.head(name)
            contenders = {"top_k of 10": problem.top_k(head, 10)}
            for implementation in self.implementations:
                label = "label_ranks" + ("" if implementation == "auto" else f" ({implementation})")
                contenders[label] = problem.label_ranks(head, implementation=implementation)
            contenders["label_ranks, 200 excluded"] = problem.label_ranks(head, exclude=seen)
            self.report(f"Ranking with the {name} head: {problem}", contenders, "top_k of 10")

    def optimizer(self) -> None:
        problem = self.large
        tables = {"points of the ball": problem.ball, "poincare head": lambda: problem.head("poincare")}
        for title, table in tables.items():
            contenders = {
                "optax.adam": problem.update(table, optax.adam(1e-3), False),
                "riemannian_adam": problem.update(table, hypdist.riemannian_adam(1e-3), False),
            }
            if table == problem.ball:  # With two tables of one shape, JAX would pair the buffers crosswise.
                contenders["the same, gradient donated"] = problem.update(
                    table, hypdist.riemannian_adam(1e-3), True
                )
            size = f"{problem.classes:,} classes, dim {problem.dim}"
            self.report(f"The update alone, {title}: {size}", contenders, "optax.adam")

    def peers(self) -> None:
        """hyperbolix builds a batch × classes × dim array for these heads, so the problem is small."""
        problem = Problem(
            min(256, self.problem.batch), min(16_384, self.problem.classes), self.problem.dim, "highest"
        )
        for name in PEERS:
            if peer := problem.hyperbolix(name):
                ours = self.streamed(problem, name, clamp=name == "poincare")
                self.report(f"Against hyperbolix: {problem}", ours | peer, next(iter(ours)))


def plot(curves: Mapping[str, Mapping[int, Cost]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for name, curve in curves.items():
        style = "k--o" if name == DENSE else "-o"
        time_axes.loglog(list(curve), [cost.seconds * 1e3 for cost in curve.values()], style, label=name)
        memory_axes.loglog(list(curve), [cost.mebibytes for cost in curve.values()], style)
    time_axes.set(xlabel="classes", ylabel="loss and gradients, ms")
    memory_axes.set(xlabel="classes", ylabel="temporaries, MiB")
    time_axes.legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    with contextlib.suppress(UsageError):  # JAX has started.
        hypdist.use_cpu_cores()
    started, on_cpu = time.monotonic(), jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS if on_cpu else SECTIONS[:-3])
    parser.add_argument("--batch", type=int, default=256 if on_cpu else 4096)
    parser.add_argument("--classes", type=int, default=131_072 if on_cpu else 1_000_000)
    parser.add_argument("--dim", type=int, nargs="+", default=[64] if on_cpu else [64, 768])
    parser.add_argument(
        "--precision", choices=get_args(Precision), default="highest" if on_cpu else "bfloat16"
    )
    parser.add_argument("--rounds", type=int, default=11, help="timed calls of each contender")
    parser.add_argument(
        "--minutes", type=float, default=30 if on_cpu else 7, help="start nothing new after this"
    )
    parser.add_argument("--plot", type=Path, help="draw time and memory against class count into this file")
    args = parser.parse_args(argv)

    device = Device.of(jax.sharding.get_abstract_mesh()).model
    print(f"## {device}, jax {jax.__version__}")
    failed: set[str] = set()
    if "check" in args.only:
        interpreted = {"pallas-tpu": "TPU kernel, interpreted"}
        if jax.__version_info__ >= (0, 12):
            interpreted["pallas-gpu"] = "GPU kernel, interpreted"
        failed = accuracy.check_backends(
            {"xla": "xla"} | (interpreted if on_cpu else {"pallas": "pallas"}), args.dim[0]
        )
    benchmark = Benchmark(
        [Problem(args.batch, args.classes, dim, args.precision) for dim in args.dim],
        [name for name in (["auto"] if on_cpu else ["xla", "pallas", "auto"]) if name not in failed],
        args.rounds,
        started + 60 * args.minutes,
    )
    for section in [section for section in SECTIONS[1:] if section in args.only]:
        if time.monotonic() > benchmark.deadline:
            print(f"\nLeft out, for lack of time: {section}")
        elif section == "busemann":
            accuracy.link_error_by_radius(args.dim[0])
        elif section == "jobs":
            _run_jobs(args.plot and args.plot.with_name("jobs.png"))
        elif section == "encoder":
            _run_fine_tuning()
        elif section == "traffic":
            _run_apart("traffic", benchmark.deadline + 45 - time.monotonic())
        elif section == "compiled" and compile_only_devices("h100", 1) is None:
            print("\nLeft out, for lack of JAX's CUDA plugin: compiled")
        elif section == "compiled":
            _run_apart("cards", benchmark.deadline + 45 - time.monotonic())
        else:
            curves = getattr(benchmark, section.replace("-", "_"))()
            if curves and args.plot:
                plot(
                    curves,
                    f"{device}, jax {jax.__version__}: batch {args.batch}, dim {args.dim[0]}",
                    args.plot,
                )
    return 1 if failed else 0


def _run_jobs(plot: Path | None) -> None:
    if missing := [name for name in ("grain", "simple_icd_10_cm") if not importlib.util.find_spec(name)]:
        print(f"\nLeft out, for lack of {' and '.join(missing)}: jobs")
    else:
        from tools import jobs

        jobs.main(["--plot", str(plot)] if plot else [])


def _run_fine_tuning() -> None:
    needed = ("torch", "transformers", "simple_icd_10_cm")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        print(f"\nLeft out, for lack of {' and '.join(missing)}: encoder")
    else:
        from tools import fine_tuning

        fine_tuning.main([])


def _run_apart(tool: str, seconds: float) -> None:
    """A tool that needs no device, and a process of its own."""
    try:
        subprocess.run(
            [sys.executable, "-m", f"tools.{tool}"],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            cwd=Path(__file__).parents[1],
            check=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        print(f"\nLeft out, for lack of time: the rest of {tool}")


if __name__ == "__main__":
    sys.exit(main())
