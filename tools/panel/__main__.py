"""Runs the default settings on the panel's tasks, beside peers, and prints the tables as Markdown.

    python -m tools.panel --out runs/panel [--data NAME TRAIN TEST] [--tune]

Each result is a file, so repeating the command goes on where it stopped. Several can share the folder.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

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


def results(folder: Path, make: Callable[[], tasks.Task], args: argparse.Namespace) -> dict[str, Result]:
    split = functools.cache(lambda: make().split(args.tune))

    def sizes() -> Result:
        train, test = split()
        classes = len({label for labels in train.labels for label in labels})
        return {"rows": len(train.labels), "classes": classes, "scored": len(test.labels)}

    def ours(head: str, dim: int) -> Result:
        return runs.ours(*split(), head=head, dim=dim, raw_scores=args.raw_scores)

    def peer(name: str) -> Result:
        return runs.peer(name, *split())

    work = {"sizes": sizes} | {name: functools.partial(peer, name) for name in args.peers}
    work |= {f"{head} {dim}": functools.partial(ours, head, dim) for dim in args.dims for head in args.heads}
    return {name: once(folder / f"{name}.json", measure) for name, measure in work.items()}


def report(found: dict[str, dict[str, Result]]) -> None:
    def percent(value: float) -> str:
        return f"{100 * value:.1f}" if value == value else ""

    models = [name for name in next(iter(found.values())) if name != "sizes"]
    rows = (
        [task, *(f"{count:,}" for count in one["sizes"].values()), *(percent(one[m]["p@1"]) for m in models)]
        for task, one in found.items()
    )
    print_table("P@1, %", ["Task", "Rows", "Classes", "Scored", *models], rows)
    for figure in ("small", "calibration", "noise", "capped"):
        ours = [name for name in models if name not in runs.PEERS]
        rows = ([task, *(percent(one[model][figure]) for model in ours)] for task, one in found.items())
        print_table(f"{figure}, %", ["Task", *ours], rows)


def main(argv: Sequence[str] | None = None) -> None:
    known = tasks.CHOSEN_ON | tasks.HELD_OUT
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder of results")
    parser.add_argument("--tasks", nargs="*", choices=known, default=[*known])
    parser.add_argument("--data", nargs=3, action="append", default=[], metavar=("NAME", "TRAIN", "TEST"))
    parser.add_argument("--heads", nargs="*", choices=HEADS, default=(DEFAULT, *EUCLIDEAN), metavar="HEAD")
    parser.add_argument("--peers", nargs="*", choices=runs.PEERS, default=runs.PEERS)
    parser.add_argument("--dims", nargs="+", type=int, default=(128, 8))
    parser.add_argument(
        "--tune", action="store_true", help="score tuning rows, and leave the reported unseen"
    )
    parser.add_argument("--raw-scores", action="store_true", help="set no rows aside, and do not calibrate")
    args = parser.parse_args(argv)
    chosen = {name: known[name] for name in args.tasks}
    for name, train, test in args.data:
        chosen[name] = functools.partial(tasks.from_files, Path(train), Path(test))
    folder = args.out / ("tuning" if args.tune else "reported") / ("raw" if args.raw_scores else "")
    report({name: results(folder / name, make, args) for name, make in chosen.items()})


if __name__ == "__main__":
    main()
