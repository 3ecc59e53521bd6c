"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hypdist.choices import FALSE_ACCEPTS, RANKS
from hypdist.cli.arguments import Flag, Querying, Ranking, WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.data.rows import Reading
from hypdist.errors import UsageError

if TYPE_CHECKING:
    from hypdist.data.batches import Dataset
    from hypdist.data.exclusions import Pairs
    from hypdist.inference.ranker import Ranker


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Querying, WithHierarchy, Ranking):
    """Measure a run's precision, recall and more."""

    json: Flag = False
    """Print one JSON object."""
    report: Path | None = None
    """A folder for a page that shows where the model errs, with classes.csv and errors.csv."""
    k: tuple[int, ...] = RANKS
    """The ranks of precision, recall and nDCG."""
    threshold: float | None = None
    """F1 counts labels that score at least this. Default: 0.5 if multi-label, else each row's top label."""
    filter: Path | None = None
    """A file of labels to leave out of rows' rankings. Each line has a row number, from 0, and a label."""
    open_set: Flag = False
    """Compare the rows with each other, by the head's distance. Their classes may be new."""
    far: tuple[float, ...] = FALSE_ACCEPTS
    """The false-accept rates at which an open set's verification is measured."""

    def reading(self, trained: Reading) -> Reading:
        return dataclasses.replace(super().reading(trained), keep_columns=self.report is not None)

    def run(self) -> None:
        from hypdist.data.exclusions import Pairs

        if self.open_set:
            for name in ("filter", "hierarchy", "report", "k", "threshold"):
                default = getattr(Evaluate, name)
                if getattr(self, name) != default:
                    raise UsageError(f"an open set ranks no classes, so --{name} has no effect")
        if self.far != FALSE_ACCEPTS and not self.open_set:
            raise UsageError("--far has no effect without --open-set")
        excluded = Pairs.read(self.filter) if self.filter else None
        ranker = self.load()
        if self.open_set:
            from hypdist.inference import open_set

            metrics = open_set.evaluate(ranker, self.inputs(ranker).of_file(self.file), self.far)
        else:
            metrics = self._evaluate_ranking(ranker, excluded)
        width = max(map(len, metrics))
        table = "\n".join(f"{name:{width}} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)

    def _evaluate_ranking(self, ranker: Ranker, excluded: Pairs | None) -> dict[str, float]:
        """Ranks the classes for each row and returns the metrics. Also writes the report, if asked to."""
        from hypdist.inference.evaluation import Evaluation
        from hypdist.reports.errors import Report, require_room
        from hypdist.sharding.peers import on_leader

        if folder := self.report:
            on_leader(lambda: require_room(folder))
        inputs = self.inputs(ranker)
        evaluation = Evaluation(ranker, self.k, self.threshold)
        # The file is streamed once, in parts. --filter needs each part's dataset, and --report its rows too.
        # The two copies stay in step: labelled input has no blank rows, so every part has a dataset.
        parts, same_parts = itertools.tee(inputs.parts_of(self.file, labelled=True))
        datasets: Iterator[Dataset] = (part.dataset for part in same_parts if part.dataset is not None)
        if excluded:
            datasets = excluded.applied(datasets, ranker.record.classes, inputs.reading)
        report = Report(evaluation)
        for dataset in datasets:
            rows = next(parts).rows
            found = evaluation.add(dataset)
            if folder:
                report.add(rows, dataset, found)
        metrics = evaluation.result()
        rule = ranker.answerer.rule  # Which answers to accept, if calibration has chosen that.
        if folder:
            title = f"{self.run_dir.resolve().name} on {self.file.name}"
            threshold = rule.threshold if rule else None
            on_leader(lambda: report.write(folder, title, metrics, threshold))
        return metrics
