"""Times predicting on ICD-10-CM, beside omikuji and beside an earlier checkout. It prints Markdown.

    python -m tools.serving RUN [--earlier CHECKOUT EXPORT]

RUN is a run of recipes/icd10.py. EXPORT is an export of the same recipe that CHECKOUT wrote.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import logging
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import omikuji

import hypdist
from hypdist.cli.recipe import Row, split
from hypdist.cores import usable_cores
from recipes import icd10
from tools import peers
from tools.timing import print_table
from tools.usage import measured

ROOT, LINES = Path(__file__).parents[1], 200_000


def medians(calls: Mapping[str, Callable[[int], object]], turns: int) -> list[float]:
    """Seconds. They take turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name, call in calls.items():
            started = time.perf_counter()
            call(turn)
            times[name].append(time.perf_counter() - started)
    return [statistics.median(found) for found in times.values()]


def omikujis(rows: list[Row], folder: Path) -> Callable[[list[str]], list[Any]]:
    """Its `predict`, on all cores for many texts."""
    names = {label: index for index, label in enumerate(sorted({row.label for row in rows}))}
    features = (words := peers.words()).fit_transform(row.text for row in rows)
    peers.train("omikuji", features, [[names[row.label]] for row in rows], len(names), folder)
    model, cores = omikuji.Model.load(str(folder / "model")), usable_cores()

    def some(texts: list[str]) -> list[Any]:
        return [model.predict(row, top_k=5) for row in peers.pairs(words.transform(texts))]

    def predict(texts: list[str]) -> list[Any]:
        if len(texts) == 1:
            return some(texts)
        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            return [*pool.map(some, (texts[at : at + 1000] for at in range(0, len(texts), 1000)))]

    return predict


def compiling_calls(predict: Callable[[list[str]], object], texts: list[str]) -> int:
    rng, seen, count = random.Random(0), list[logging.LogRecord](), 0
    for size in (1, 2, 100):
        predict(texts[:size])
    logging.getLogger("jax").addHandler(handler := logging.Handler())
    handler.emit = seen.append  # type: ignore[assignment]
    with jax.log_compiles():
        for _ in range(200):
            seen.clear()
            predict(
                [" ".join(rng.sample(texts, rng.randint(1, 20))) for _ in range(round(600 ** rng.random()))]
            )
            count += bool(seen)
    return count


def command(checkout: Path, export: Path, file: Path, turn: int) -> object:
    """With a cache of compiled programs that is empty in each turn."""
    variables = {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=file.parent), "PYTHONPATH": str(checkout)}
    return measured(
        [sys.executable, "-m", "hypdist", "predict", export.absolute(), file], checkout, variables
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--earlier", nargs=2, type=Path, metavar=("CHECKOUT", "EXPORT"))
    args, (train, held_out) = parser.parse_args(argv), split(icd10.task().rows, tune=False)
    texts = [row.text for row in held_out]
    with tempfile.TemporaryDirectory() as scratch:
        hypdist.load(args.run).export(export := (folder := Path(scratch)) / "export")
        ours, theirs = hypdist.load(export).predict, omikujis(train, folder)
        many = (texts * (1 + LINES // len(texts)))[:LINES]
        for name, lines in {"one": texts[:1], "many": many}.items():
            (folder / name).write_text("\n".join(lines), encoding="utf-8")
        compiled = compiling_calls(ours, texts)
        rows = {
            "A warm query, beside omikuji's": medians(
                {"ours": lambda i: ours([texts[i]]), "theirs": lambda i: theirs([texts[i]])}, 2000
            ),
            f"The whole command on {LINES:,} lines, beside omikuji's warm calls": medians(
                {
                    "ours": functools.partial(command, ROOT, export, folder / "many"),
                    "theirs": lambda _: theirs(many),
                },
                1,
            ),
        }
        if args.earlier:
            pairs = {"ours": (ROOT, export), "theirs": (args.earlier[0], args.earlier[1])}
            calls = {name: functools.partial(command, *pair, folder / "one") for name, pair in pairs.items()}
            rows["The whole command on one line, beside the earlier checkout's"] = medians(calls, 5)
    table = ([name, f"{a * 1e3:,.2f}", f"{b * 1e3:,.2f}", f"{a / b:.2f}"] for name, (a, b) in rows.items())
    print_table("Predicting", ["", "hypdist, ms", "the other, ms", "ratio"], table)
    print(f"\n{compiled} of 200 calls with 1 to 600 texts of random lengths compiled.")


if __name__ == "__main__":
    main()
