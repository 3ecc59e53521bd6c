"""Times the trainer's whole sampled step at two class counts, and measures a real run's memory.

    python -m tools.scale [--classes 10000000] [--heads NAME ...] [--sampler popularity] [--times-only]
    python -m tools.scale --run runs/icd10-sampled

It prints Markdown. The memory is read from /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hypdist
from hypdist.choices import Sampler
from hypdist.config.jobs import job_of
from hypdist.config.resolution import planned
from hypdist.config.settings import Architecture
from hypdist.data.batches import Batch, batches
from hypdist.data.classes import Classes
from hypdist.diagnosis.planning import abstract_run, cost
from hypdist.encoders.bag.batches import FEATURES_A_ROW, Packed
from hypdist.runs.folder import RunFolder
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.processes import BatchShare
from hypdist.training.negatives import step_frequencies
from hypdist.training.state import training_blueprint
from hypdist.training.step import compiled_step
from tools.timing import print_table
from tools.usage import measured

BATCH, DIM, NEGATIVES, FEATURES = 256, 32, 8192, 10_000


def spec(head: str) -> RunSpec:
    return planned(Architecture(head=head, dim=DIM, batch_size=BATCH, negatives=NEGATIVES))


def repeated(state: nnx.State, shapes: nnx.State) -> nnx.State:
    """A copy of `state` with its rows repeated to fill `shapes`. Drawing as many takes far more memory."""
    resize = jax.jit(
        lambda x, shape: jnp.copy(x) if x.shape == shape else jnp.resize(x, shape), static_argnums=1
    )
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(shapes), strict=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), [resize(x, like.shape) for x, like in pairs])


def step_times(runs: Sequence[tuple[Record, Iterator[Batch]]], rounds: int) -> list[float]:
    """Median seconds. The runs take turns, and each step has a new batch, so no row is in cache."""
    with jax.set_mesh(mesh := with_auto_axes(hypdist.make_mesh(1, 1))):
        blueprints = [training_blueprint(record, mesh) for record, _ in runs]
        steps = [compiled_step(one, record.spec) for one, (record, _) in zip(blueprints, runs, strict=True)]
        frequencies = [step_frequencies(record, mesh) for record, _ in runs]
        first = blueprints[0].initial()
        states = [repeated(first, one.shapes) for one in blueprints]
        times = np.zeros((rounds, len(runs)))
        for turn, index in np.ndindex(times.shape):
            inputs = next(runs[index][1]), np.zeros(1, np.int32), frequencies[index]
            started = time.perf_counter()
            states[index], _ = jax.block_until_ready(steps[index](states[index], *inputs))
            times[turn, index] = time.perf_counter() - started
    return np.median(times, axis=0).tolist()


def made_up_run(head: str, classes: int, sampler: Sampler) -> tuple[Record, Iterator[Batch]]:
    """A run whose classes' counts follow Zipf's law, in no order, and its batches."""

    def stream() -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        while True:
            ids = rng.integers(FEATURES, size=BATCH * FEATURES_A_ROW, dtype=np.int32)
            bags = Packed(ids, np.ones(len(ids), np.float32), np.full(BATCH, FEATURES_A_ROW, np.int32))
            yield Batch(bags, rng.integers(classes, size=(BATCH, 1), dtype=np.int32))

    record = abstract_run(RunSpec.of(spec(head).settings() | {"sampler": sampler}), classes, FEATURES)
    counts = np.random.default_rng(0).permutation(classes // np.arange(1, classes + 1))
    return dataclasses.replace(record, classes=Classes(range(classes), counts)), stream()


def against_the_full_softmax(run: Path, rounds: int) -> None:
    runs = []
    config = hypdist.Config.from_file(RunFolder(run).repeat, out=run / "unused")
    for settings in (dataclasses.replace(config, negatives=None, sampler="uniform"), config):
        job = job_of(settings)
        batch_size = job.record.spec.data.batch_size
        runs.append(
            (job.record, batches(job.training_data(), batch_size, BatchShare(), range(rounds), seed=0))
        )
    full, sampled = step_times(runs, rounds)
    print_table(
        f"A whole step of {run.name}, ms",
        ["all classes", f"{config.negatives} negatives", "ratio"],
        [[f"{1e3 * full:.1f}", f"{1e3 * sampled:.1f}", f"{full / sampled:.2f}"]],
    )


def peak(folder: Path, head: str, steps: int, devices: int) -> float:
    """The most GiB that a `hypdist train` process holds, with a save in its middle and one at its end."""
    command = [sys.executable, "-m", "hypdist", "train", "rows.txt", "--out", "run", "--cache", "cache"]
    options = {"head": head, "dim": DIM, "batch-size": BATCH, "negatives": NEGATIVES, "steps": steps}
    options |= {"simulate": devices, "checkpoint-every": 25, "keep-checkpoints": 1}
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return measured(command, folder).mebibytes / 2**10


def print_peaks(head: str, classes: int) -> None:
    rng = np.random.default_rng(0)
    planned_cost = cost(abstract_run(spec(head), classes, FEATURES), hypdist.make_mesh(1, 1))
    held = (planned_cost.parameters + planned_cost.optimizer_state) / 2**30
    with tempfile.TemporaryDirectory() as scratch:
        with (Path(scratch) / "rows.txt").open("w") as file:
            print(25_000, FEATURES, classes, file=file)
            for label in rng.integers(classes, size=25_000):
                print(label, *(f"{i}:1" for i in rng.integers(FEATURES, size=FEATURES_A_ROW)), file=file)
        runs = {
            "new, on 1×1": peak(Path(scratch), head, 50, 1),
            "resumed on 1×3": peak(Path(scratch), head, 100, 3),
        }
    print_table(
        f"The peak of `hypdist train`: {classes:,} classes, {head}, {held:.2f} GiB of weights and state",
        ["", "GiB"],
        ([name, f"{found:.2f}"] for name, found in runs.items()),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--classes", type=int, default=10_000_000)
    parser.add_argument("--heads", nargs="+", default=["hyperboloid-busemann", "poincare", "distance", "fgg"])
    parser.add_argument("--sampler", choices=get_args(Sampler), default="uniform")
    parser.add_argument("--times-only", action="store_true", help="do not measure a real run's memory")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--run", type=Path, help="instead, time this sampled run's step against the full one")
    args = parser.parse_args(argv)
    if args.run:
        against_the_full_softmax(args.run, args.rounds)
        return

    if not args.times_only:
        print_peaks(args.heads[0], args.classes)
    counts = (args.classes // 100, args.classes)
    times = (
        (name, step_times([made_up_run(name, n, args.sampler) for n in counts], args.rounds))
        for name in args.heads
    )
    print_table(
        f"A whole step, ms: {NEGATIVES:,} negatives ({args.sampler}), batch {BATCH}, dim {DIM}, Adam, "
        f"jax {jax.__version__}",
        ["", *(f"{count:,} classes" for count in counts), "ratio"],
        ([name, f"{1e3 * few:.1f}", f"{1e3 * many:.1f}", f"{many / few:.2f}"] for name, (few, many) in times),
    )


if __name__ == "__main__":
    main()
