"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from hypdist.cli.arguments import Flag, Scoring, WithHierarchy
from hypdist.cli.reporting import write_result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Scoring, WithHierarchy):
    """Measure a run's precision, recall and more, ranking all classes."""

    json: Flag = False
    """Print one JSON object."""
    filter: Path | None = None
    """Lines of a row's number from 0 and a label, which that row's ranking leaves out."""

    def run(self) -> None:
        from hypdist.data.exclusions import Pairs

        pairs, ranker = self.filter and Pairs.read(self.filter), self.load()
        datasets = self.datasets(ranker, labelled=True)
        metrics = ranker.evaluate(pairs.applied(datasets, ranker.record.classes) if pairs else datasets)
        table = "\n".join(f"{name:15} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)
