"""Runs the default settings on the panel's tasks, beside peers, and prints the tables as Markdown.

    python -m tools.panel --out runs/panel [--data NAME TRAIN TEST] [--tune]

Each result is a file, so repeating the command goes on where it stopped. Several can share the folder.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import numpy as np

from hypdist.model.kinds import HEADS
from hypdist.runs.places import replace
from tools.panel import runs, tasks
from tools.timing import print_table

DEFAULT, EUCLIDEAN = "hyperboloid-busemann", ("cosine", "linear")
Result = dict[str, float]


def once(path: Path, measure: Callable[[], Result]) -> Result:
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            replace(path, json.dumps(measure()).encode())
        return json.loads(path.read_text())


def mean(results: Sequence[Result], weights: Sequence[int] | None = None) -> Result:
    """Of the figures that all the results have."""
    names = (name for name in results[0] if all(name in one for one in results))
    return {name: float(np.average([one[name] for one in results], weights=weights)) for name in names}


def results(folder: Path, make: Callable[[], tasks.Task], args: argparse.Namespace) -> dict[str, Result]:
    """A task's sizes, and each model's figures, averaged over the seeds and any folds."""
    splits = functools.cache(lambda: make().splits(args.tune))

    def over_folds(measure: Callable[[tasks.Split], Result]) -> Result:
        return mean([measure(split) for split in splits()], [len(split.test.labels) for split in splits()])

    def sizes() -> Result:
        train = splits()[0].train.labels if splits() else []
        classes = len({label for labels in train for label in labels})
        return {
            "rows": len(train),
            "classes": classes,
            "scored": sum(len(one.test.labels) for one in splits()),
        }

    def peer(name: str) -> Result:
        return {"p@1": max(over_folds(functools.partial(runs.peer, name)).values())}

    def ours(head: str, dim: int, seed: int) -> Result:
        options = {"head": head, "dim": dim or None, "seed": seed, "raw_scores": args.raw_scores}
        if dim:  # Heads are compared at a given dim, where class terms would hide their differences.
            options["class_terms"] = 0
        return over_folds(functools.partial(runs.ours, **options))

    found = {"sizes": once(folder / "sizes.json", sizes)}
    if not found["sizes"]["scored"]:
        return {}
    for name in args.peers:
        found[name] = once(folder / f"{name}.json", functools.partial(peer, name))
    for dim, head in itertools.product(args.dims, args.heads):
        name = f"{head} {dim}" if dim else head
        seeds = {folder / f"{name} seed {n}.json": functools.partial(ours, head, dim, n) for n in args.seeds}
        found[name] = mean([once(path, measure) for path, measure in seeds.items()])
    return found


def report(found: dict[str, dict[str, Result]]) -> None:
    def percent(value: float) -> str:
        return f"{100 * value:.1f}" if value == value else ""

    def standard_error(one: dict[str, Result]) -> float:
        """Of the best model's P@1."""
        best = max(one[model]["p@1"] for model in models)
        return (best * (1 - best) / one["sizes"]["scored"]) ** 0.5

    models = [name for name in next(iter(found.values())) if name != "sizes"]
    ours = [name for name in models if name not in runs.PEERS]
    rows = (
        [task, *(f"{count:,}" for count in one["sizes"].values())]
        + [percent(value) for value in (*(one[model]["p@1"] for model in models), standard_error(one))]
        for task, one in found.items()
    )
    print_table("P@1, %", ["Task", "Rows", "Classes", "Scored", *models, "Standard error"], rows)
    for figure in ("small", "calibration", "noise", "capped"):
        rows = ([task, *(percent(one[model][figure]) for model in ours)] for task, one in found.items())
        print_table(f"{figure}, %", ["Task", *ours], rows)
    totals = [f"{sum(one[model]['seconds'] for one in found.values()):.0f}" for model in ours]
    print_table("Training each task once, CPU seconds", ours, [totals])


def main(argv: Sequence[str] | None = None) -> None:
    known = tasks.PANEL | tasks.HELD_OUT | tasks.LARGE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder of results")
    parser.add_argument("--tasks", nargs="*", choices=known, default=[*tasks.PANEL, *tasks.HELD_OUT])
    parser.add_argument("--data", nargs=3, action="append", default=[], metavar=("NAME", "TRAIN", "TEST"))
    parser.add_argument("--heads", nargs="*", choices=HEADS, default=(DEFAULT, *EUCLIDEAN), metavar="HEAD")
    parser.add_argument("--peers", nargs="*", choices=runs.PEERS, default=runs.PEERS)
    parser.add_argument(
        "--dims", nargs="+", type=int, default=(0, 8), help="0 is the default; others get no class terms"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=(0, 1, 2))
    parser.add_argument(
        "--tune", action="store_true", help="score tuning rows, and leave the reported unseen"
    )
    parser.add_argument("--raw-scores", action="store_true", help="set no rows aside, and do not calibrate")
    args = parser.parse_args(argv)
    chosen = {name: known[name] for name in args.tasks}
    for name, train, test in args.data:
        chosen[name] = functools.partial(tasks.from_files, Path(train), Path(test))
    folder = args.out / ("tuning" if args.tune else "reported") / ("raw" if args.raw_scores else "")
    report({name: found for name, make in chosen.items() if (found := results(folder / name, make, args))})


if __name__ == "__main__":
    main()
