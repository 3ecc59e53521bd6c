"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import json

from hypdist.cli.arguments import Flag, Scoring, WithHierarchy
from hypdist.cli.reporting import write_result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Scoring, WithHierarchy):
    """Measure a run's precision, recall and more, ranking all classes."""

    json: Flag = False
    """Print one JSON object."""

    def run(self) -> None:
        ranker = self.load()
        metrics = ranker.evaluate(self.datasets(ranker, labelled=True))
        table = "\n".join(f"{name:15} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)
