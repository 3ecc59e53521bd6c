"""Measures decision rules, and updates with --init-from. docs/decisions.md and training.md have the results.

python -m tools.decisions halvings RUN FILE    a rule from half of the rows is tried on the other half
python -m tools.decisions update FOLDER        5% of ICD-10-CM's codes are held back, and then added
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hypdist
from hypdist.cli.recipe import Row, split
from hypdist.data.batches import Dataset
from hypdist.inference import calibrating
from hypdist.inference.answers import SUMMED, Ranked
from hypdist.inference.ranker import Ranker
from hypdist.inference.thresholds import Outcomes
from recipes import icd10
from tools.timing import print_table

TARGET = 0.95


def halvings(run: Path, file: Path, count: int) -> None:
    """Each half gets its own calibration and rule, as `hypdist calibrate` would give it."""
    ranker = hypdist.load(run)._ranker
    dataset = ranker.inputs.of_source(file, "validation").labelled()
    ranker = _remembering(ranker, dataset)
    rows, rng = dataset.rows(np.arange(len(dataset))), np.random.default_rng(0)
    points: dict[bool, list[Any]] = {False: [], True: []}
    for _ in range(count):
        is_known = rng.permutation(len(rows)) < len(rows) // 2
        calibration = calibrating.fit(ranker, [dataclasses.replace(dataset, kept=rows[is_known])])
        both = Outcomes.of(ranker.with_calibration(calibration), [dataset], back_off=True)
        for back_off, found in points.items():
            outcomes = both if back_off else both.where(both.candidates.answers >= 0)
            rule, others = _of_rows(outcomes, is_known).rule(TARGET), _of_rows(outcomes, ~is_known)
            found.append(
                others.eligible(rule.accepts_unknown_words).point(rule.threshold)[1:] if rule else (0, np.nan)
            )
    table = []
    for back_off, found in points.items():
        accepted, precision = np.array(found).T
        met = f"{np.sum(precision >= TARGET)} of {count}"
        table.append(
            [
                "with back-off" if back_off else "classes only",
                met,
                f"{accepted.mean():.1%}",
                f"{np.nanmean(precision):.1%}",
            ]
        )
    print_table(f"A target of {TARGET}, on the other half", ["Rule", "Met", "Accepted", "Precision"], table)


def _remembering(ranker: Ranker, whole: Dataset) -> Ranker:
    """For parts of this data set. It ranks the whole of it, once for each sharpness."""

    @functools.cache
    def ranked(sharpness: float) -> Ranked:
        everything = dataclasses.replace(whole, kept=None)
        return Ranked.joined([part for _, part in ranker.rank(everything, SUMMED, sharpness)])

    class Remembering(Ranker):
        def rank(
            self, dataset: Dataset, k: int, sharpness: float | None = None, prepared: bool = True
        ) -> Iterator[tuple[np.ndarray, Ranked]]:
            rows = dataset.rows(np.arange(len(dataset)))
            found = Ranked(
                *(column[rows] for column in ranked(sharpness or self.answerer.score_map.sharpness))
            )
            yield rows, found._replace(log_p=found.log_p[:, :k], ids=found.ids[:, :k])

    return Remembering(ranker.model, ranker.record, ranker.inputs, ranker.mesh)


def _of_rows(outcomes: Outcomes, chosen: np.ndarray) -> Outcomes:
    some = outcomes.where(chosen[outcomes.candidates.rows])
    candidates = some.candidates._replace(rows=(np.cumsum(chosen) - 1)[some.candidates.rows])
    return dataclasses.replace(some, candidates=candidates, familiarity=some.familiarity[chosen])


def update(folder: Path, tune: bool) -> None:
    def is_new(row: Row) -> bool:
        return zlib.adler32(row.label.encode()) % 20 == 0

    def train(name: str, new: bool, **options: Any) -> Any:
        pairs: Any = [(row.text, row.label) for row in training if is_new(row) == new]
        return hypdist.train(hypdist.Config(train=pairs, out=folder / name, **options))

    def top_1(classifier: Any, new: bool) -> str:
        rows = [row for row in held_out if is_new(row) == new]
        best = classifier.predict([row.text for row in rows], top_k=1)
        return f"{np.mean([one.labels[0] == row.label for one, row in zip(best, rows, strict=True)]):.1%}"

    training, held_out = split(icd10.task().rows, tune)
    runs = {"before": train("before", False), "updated": train("updated", True, init_from=folder / "before")}
    table = [[name, top_1(run, False), top_1(run, True)] for name, run in runs.items()]
    print_table("Top-1", ["Run", "Old codes", "New codes"], table)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("halvings", "update"))
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=100, help="of halvings")
    parser.add_argument("--tune", action="store_true", help="score the update on tuning rows")
    args = parser.parse_args(argv)
    if args.what == "halvings":
        halvings(args.paths[0], args.paths[1], args.count)
    else:
        update(args.paths[0], args.tune)


if __name__ == "__main__":
    main()
