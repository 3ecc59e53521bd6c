"""Times whole jobs, from a file to a saved model, beside omikuji and napkinXC. It prints Markdown.

    python -m tools.jobs [--data TRAIN VALID] [--before FOLDER] [--plot docs/jobs.png]

Each job is a process of its own with an empty cache, and is scored afterwards, off the clock. The rows are
ICD-10-CM's, and those of any --data. A peer joins in if it is installed, with scikit-learn.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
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
        return Result(usage, json.loads(score.output)["p@1"])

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
        for name, (usage, hits) in results.items()
    )
    print_table(title, ["", "seconds", "CPU seconds", "peak MiB", "P@1"], rows)


def plot(found: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * len(found), 3.8), layout="constrained")
    for axes, (title, results) in zip(
        figure.subplots(1, len(found), squeeze=False)[0], found.items(), strict=True
    ):
        curves: dict[str, list[tuple[float, float]]] = {}
        for name, (usage, hits) in results.items():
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs=2, type=Path, action="append", default=[], metavar=("TRAIN", "VALID"))
    parser.add_argument(
        "--before", type=Path, help="a checkout of an earlier hypdist, to run beside this one"
    )
    parser.add_argument("--plot", type=Path, help="draw accuracy against time into this file")
    args = parser.parse_args(argv)
    trees = {"hypdist": ROOT} | ({"hypdist before": args.before.resolve()} if args.before else {})

    with tempfile.TemporaryDirectory() as scratch:
        parts = zip(("train", "valid"), split(icd10.task().rows, tune=False), strict=True)
        codes = Data(*(write_table(Path(scratch) / f"{name}.tsv", Row._fields, rows) for name, rows in parts))
        found = {"ICD-10-CM": compare("ICD-10-CM", codes, trees, curve=True)}
    for train, valid in args.data:
        found[train.name] = compare(train.name, Data(train.resolve(), valid.resolve()), trees, curve=False)
    print_results("The ICD-10 recipe, with its scoring", {name: recipe(tree) for name, tree in trees.items()})
    if args.plot:
        plot(found, args.plot)


if __name__ == "__main__":
    main()
