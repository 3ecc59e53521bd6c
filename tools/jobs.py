"""Times whole jobs, from a file to a saved model, beside omikuji and napkinXC. It prints Markdown.

    python -m tools.jobs [--data TRAIN VALID] [--before FOLDER] [--plot docs/jobs.png]
    python -m tools.jobs --only icd10 --before FOLDER [--turns 3]
    python -m tools.jobs --only dims [--before FOLDER] [--turns 3]

Each job is a process of its own with an empty cache, and is scored afterwards, off the clock. The rows are
ICD-10-CM's, and those of any --data. A peer joins in if it is installed, with scikit-learn.

`--only icd10` races this checkout against an earlier one, with the default options and with sampled classes.
`--only dims` compares the examples a second at dim 8 and at dim 128, on made-up texts.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import statistics
import string
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hypdist.cli.recipe import Row, split, write_table
from hypdist.data import formats
from hypdist.data.rows import Reading
from recipes import icd10
from tools.timing import print_table
from tools.usage import Usage, measured

ROOT = Path(__file__).resolve().parents[1]
PEERS = ("omikuji", "napkinxc")

QUICK = "--char-ngrams 0 --feature-dropout 0 --negatives 256"
"""For the curve of accuracy against time. They were chosen on ICD-10-CM's tuning rows."""
EPOCHS = (2, 3, 4, 6)

RACED = ("", "--negatives 1024 --epochs 2")
"""The options that `--only icd10` times."""
WORDS = (60, 200, 20_000)
"""The made-up texts' vocabularies. Only the first is small enough for a replicated table at dim 128."""

PREPARE = """import sys, time, jax, hypdist
from pathlib import Path
from hypdist.data import cache, corpus, rows
try:
    from hypdist.config.jobs import job_of
    prepare = lambda config: job_of(config).training_data()
except ImportError:  # In a --before of format 2.
    from hypdist.training.preparation import prepare
jax.devices()
started = time.perf_counter()
corpus.from_files(cache.Cache(), Path(sys.argv[1]), rows.Reading())
read = time.perf_counter()
prepare(hypdist.Config(train=sys.argv[1], out="run"))
print(read - started, time.perf_counter() - read)
"""


class Result(NamedTuple):
    usage: Usage
    precision: float
    step_seconds: float | None = None
    """The part of `usage.seconds` that went into training steps."""


class Speeds(NamedTuple):
    examples_per_second: float
    """The median of the log's lines."""
    seconds: float
    """Of all steps, counting each as a full batch."""


def logged_speeds(run: Path) -> Speeds:
    batch_size = json.loads((run / "config.json").read_text())["spec"]["data"]["batch_size"]
    lines = [
        line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in line
    ]
    speeds = np.array([line["examples_per_second"] for line in lines])
    steps = np.diff([0, *(line["step"] for line in lines)])
    return Speeds(float(np.median(speeds)), float(np.sum(steps * batch_size / speeds)))


@dataclasses.dataclass(frozen=True)
class Data:
    train: Path
    valid: Path

    def hypdist(self, tree: Path, options: str = "") -> Result:
        with tempfile.TemporaryDirectory() as scratch:
            usage = python(
                tree, scratch, "-m", "hypdist", "train", self.train, "--out", "run", *options.split()
            )
            score = python(tree, scratch, "-m", "hypdist", "eval", "run", self.valid, "--json")
            speeds = logged_speeds(Path(scratch) / "run")
        return Result(usage, json.loads(score.output)["p@1"], speeds.seconds)

    def peer(self, name: str) -> Result:
        with tempfile.TemporaryDirectory() as scratch:
            for role, path in {"train": self.train, "valid": self.valid}.items():
                rows = (row for row in formats.read(path, Reading()) if row.labels)
                content = [[[*dict.fromkeys(map(str, row.labels))], row.content] for row in rows]
                (Path(scratch) / role).write_text(json.dumps(content))
            usage = python(ROOT, scratch, "-m", "tools.peers", name, "train", "train")
            score = python(ROOT, scratch, "-m", "tools.peers", name, "score", "train", "valid")
        return Result(usage, json.loads(score.output.splitlines()[-1])["p@1"])

    def preparation(self, tree: Path) -> list[float]:
        """The seconds to read the file and to make its features, in the middle run of three."""
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as scratch:
                runs.append([*map(float, python(tree, scratch, "-c", PREPARE, self.train).output.split())])
        return sorted(runs, key=sum)[1]


def python(tree: Path, scratch: str, *args: str | Path) -> Usage:
    """With the hypdist of that checkout, and a cache in `scratch`."""
    return measured(
        [sys.executable, *args], Path(scratch), {"PYTHONPATH": str(tree), "XDG_CACHE_HOME": scratch}
    )


def recipe(tree: Path) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        usage = python(tree, scratch, tree / "recipes/icd10.py", "--out", "run")
        last = (Path(scratch) / "run/metrics.jsonl").read_text().splitlines()[-1]
    return Result(usage, json.loads(last)["valid/p@1"])


def write_made_up_texts(path: Path, words: int, rows: int = 50_000, classes: int = 6500) -> Path:
    """Short texts from a vocabulary of `words` words: three of their class's own, and five by Zipf's law."""
    random = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    vocabulary = np.array(["".join(random.choice(letters, random.integers(3, 10))) for _ in range(words)])
    frequencies = 1 / np.arange(1, words + 1)
    labels = np.arange(rows) % classes
    own = random.integers(words, size=(classes, 3))[labels]
    common = random.choice(words, size=(rows, 5), p=frequencies / frequencies.sum())
    texts = vocabulary[random.permuted(np.hstack([own, common]), axis=1)]
    lines = ([f"class{label}", " ".join(text)] for label, text in zip(labels, texts, strict=True))
    return write_table(path, ("label", "text"), lines)


def print_results(title: str, results: Mapping[str, Result]) -> None:
    rows = (
        [
            name,
            f"{usage.seconds:.1f}",
            f"{usage.cpu_seconds:.1f}",
            f"{usage.mebibytes:,.0f}",
            f"{100 * hits:.1f}",
        ]
        for name, (usage, hits, _) in results.items()
    )
    print_table(title, ["", "seconds", "CPU seconds", "peak MiB", "P@1"], rows)


def plot(found: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * len(found), 3.8), layout="constrained")
    for axes, (title, results) in zip(
        figure.subplots(1, len(found), squeeze=False)[0], found.items(), strict=True
    ):
        curves: dict[str, list[tuple[float, float]]] = {}
        for name, (usage, hits, _) in results.items():
            curves.setdefault(name.partition(":")[0], []).append((usage.cpu_seconds, 100 * hits))
        for name, points in curves.items():
            axes.semilogx(*zip(*points, strict=True), "-o" if len(points) > 1 else "s", label=name)
        axes.set(xlabel="CPU seconds, start-up included", ylabel="P@1, %")
        axes.set_title(title, parse_math=False)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def compare(title: str, data: Data, trees: Mapping[str, Path], curve: bool) -> dict[str, Result]:
    times = {name: data.preparation(tree) for name, tree in trees.items()}
    rows = ([name, *(f"{part:.2f}" for part in parts)] for name, parts in times.items())
    print_table(f"Preparing {title}, seconds", ["", "reading", "features"], rows)
    results = {name: data.hypdist(tree) for name, tree in trees.items()}
    for epochs in EPOCHS if curve else ():
        results[f"hypdist, quick: --epochs {epochs}"] = data.hypdist(ROOT, f"{QUICK} --epochs {epochs}")
    for name in PEERS:
        if importlib.util.find_spec(name) and importlib.util.find_spec("sklearn"):
            results[name] = data.peer(name)
    print_results(f"From file to model: {title}", results)
    return results


def write_icd10(folder: Path) -> Data:
    parts = zip(("train", "valid"), split(icd10.task().rows, tune=False), strict=True)
    return Data(*(write_table(folder / f"{name}.tsv", Row._fields, rows) for name, rows in parts))


def race_checkouts(data: Data, trees: Mapping[str, Path], options: str, turns: int) -> None:
    """Prints each checkout's medians, and its wall time over the last one's. They take turns."""
    results: dict[str, list[Result]] = {name: [] for name in trees}
    for _ in range(turns):
        for name, tree in trees.items():
            results[name].append(data.hypdist(tree, options))
    baseline = [*results.values()][-1]
    rows = []
    for name, runs in results.items():
        ratios = (run.usage.seconds / other.usage.seconds for run, other in zip(runs, baseline, strict=True))
        rows.append(
            [
                name,
                f"{statistics.median(run.usage.seconds for run in runs):.1f}",
                f"{statistics.median(ratios):.2f}",
                f"{statistics.median(run.usage.seconds - (run.step_seconds or 0) for run in runs):.1f}",
                f"{statistics.median(run.usage.cpu_seconds for run in runs):.1f}",
                f"{100 * statistics.median(run.precision for run in runs):.1f}",
            ]
        )
    header = ["", "seconds", "ratio", "seconds outside the steps", "CPU seconds", "P@1"]
    print_table(f"hypdist train {options}".strip(), header, rows)


def race_dims(texts: Path, tree: Path, turns: int, steps: int = 60) -> list[str]:
    """A row of a table: the features, the examples a second at dims 8 and 128, and their ratio."""
    speeds: dict[int, list[float]] = {8: [], 128: []}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(turns):
            for dim, found in speeds.items():
                run = Path(scratch) / f"run-{turn}-{dim}"
                options = f"--dim {dim} --steps {steps} --log-every 10".split()
                python(tree, scratch, "-m", "hypdist", "train", texts, "--out", run, *options)
                found.append(logged_speeds(run).examples_per_second)
        features = len(json.loads((run / "features.json").read_text())["terms"])
    ratio = statistics.median(narrow / wide for narrow, wide in zip(speeds[8], speeds[128], strict=True))
    return [
        f"{features:,}",
        *(f"{statistics.median(found):,.0f}" for found in speeds.values()),
        f"{ratio:.2f}",
    ]


def compare_dims(trees: Mapping[str, Path], turns: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = [write_made_up_texts(Path(scratch) / f"{words}.tsv", words) for words in WORDS]
        for name, tree in trees.items():
            rows = (race_dims(texts, tree, turns) for texts in files)
            print_table(f"Examples a second: {name}", ["Features", "dim 8", "dim 128", "ratio"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs=2, type=Path, action="append", default=[], metavar=("TRAIN", "VALID"))
    parser.add_argument(
        "--before", type=Path, help="a checkout of an earlier hypdist, to run beside this one"
    )
    parser.add_argument("--plot", type=Path, help="draw accuracy against time into this file")
    parser.add_argument("--only", choices=("icd10", "dims"), help="run one race, and no peer")
    parser.add_argument("--turns", type=int, default=3, help="how often each contender of --only runs")
    args = parser.parse_args(argv)
    trees = {"hypdist": ROOT} | ({"hypdist before": args.before.resolve()} if args.before else {})
    if args.only == "dims":
        compare_dims(trees, args.turns)
        return

    with tempfile.TemporaryDirectory() as scratch:
        codes = write_icd10(Path(scratch))
        if args.only == "icd10":
            for options in RACED:
                race_checkouts(codes, trees, options, args.turns)
            return
        found = {"ICD-10-CM": compare("ICD-10-CM", codes, trees, curve=True)}
    for train, valid in args.data:
        found[train.name] = compare(train.name, Data(train.resolve(), valid.resolve()), trees, curve=False)
    print_results("The ICD-10 recipe, with its scoring", {name: recipe(tree) for name, tree in trees.items()})
    if args.plot:
        plot(found, args.plot)


if __name__ == "__main__":
    main()
