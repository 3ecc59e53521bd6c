"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING

from hypdist.choices import FALSE_ACCEPTS, RANKS
from hypdist.cli.arguments import Flag, Querying, WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.data.rows import Reading
from hypdist.errors import UsageError

if TYPE_CHECKING:
    from hypdist.data.exclusions import Pairs
    from hypdist.inference.ranker import Ranker


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Querying, WithHierarchy):
    """Measure a run's precision, recall and more, ranking all classes."""

    json: Flag = False
    """Print one JSON object."""
    report: Path | None = None
    """A folder for a page that shows where the model errs, with classes.csv and errors.csv."""
    k: tuple[int, ...] = RANKS
    """The ranks of precision, recall and nDCG."""
    threshold: float | None = None
    """F1 counts the labels with at least this score. Default: the best label, or 0.5 with several a row."""
    filter: Path | None = None
    """Lines of a row's number from 0 and a label, which that row's ranking leaves out."""
    open_set: Flag = False
    """Compare the rows with each other, by the head's distance. Their classes may be new."""
    far: tuple[float, ...] = FALSE_ACCEPTS
    """The false-accept rates at which an open set's verification is measured."""

    def reading(self, trained: Reading) -> Reading:
        return dataclasses.replace(super().reading(trained), keep_columns=self.report is not None)

    def run(self) -> None:
        from hypdist.data.exclusions import Pairs

        for name in ("filter", "hierarchy", "report", "k", "threshold") if self.open_set else ():
            if getattr(self, name) != getattr(Evaluate, name):
                raise UsageError(f"an open set ranks no classes, so --{name} has no effect")
        if self.far != FALSE_ACCEPTS and not self.open_set:
            raise UsageError("--far has no effect without --open-set")
        pairs, ranker = Pairs.read(self.filter) if self.filter else None, self.load()
        if self.open_set:
            from hypdist.inference import open_set

            metrics = open_set.evaluate(ranker, self.inputs(ranker).of_file(self.file), self.far)
        else:
            metrics = self._evaluated(ranker, pairs)
        width = max(map(len, metrics))
        table = "\n".join(f"{name:{width}} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)

    def _evaluated(self, ranker: Ranker, pairs: Pairs | None) -> dict[str, float]:
        from hypdist.inference.evaluation import Evaluation
        from hypdist.reports.errors import Report, require_room
        from hypdist.sharding.peers import on_leader

        if folder := self.report:
            on_leader(lambda: require_room(folder))
        inputs, evaluation = self.inputs(ranker), Evaluation(ranker, self.k, self.threshold)
        parts, again = itertools.tee(inputs.parts_of(self.file, labelled=True))
        datasets = (part.dataset for part in again if part.dataset is not None)
        report = Report(evaluation)
        for dataset in pairs.applied(datasets, ranker.record.classes, inputs.reading) if pairs else datasets:
            rows, found = next(parts).rows, evaluation.add(dataset)
            if folder:
                report.add(rows, dataset, found)
        metrics, rule = evaluation.result(), ranker.answerer.rule
        if folder:
            title, threshold = (
                f"{self.run_dir.resolve().name} on {self.file.name}",
                rule.threshold if rule else None,
            )
            on_leader(lambda: report.write(folder, title, metrics, threshold))
        return metrics
