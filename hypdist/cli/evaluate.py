"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from hypdist.cli.arguments import Flag, Scoring
from hypdist.cli.reporting import write_result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Scoring):
    """Measure a run's precision, recall and more, ranking all classes."""

    hierarchy: Path | None = None
    """A table of the labels' child and parent. Default: the run's."""
    json: Flag = False
    """Print one JSON object."""

    def run(self) -> None:
        from hypdist.data.hierarchy import Hierarchy

        classifier = self.load()
        if self.hierarchy:
            record = dataclasses.replace(classifier._record, hierarchy=Hierarchy.read(self.hierarchy))
            classifier = dataclasses.replace(classifier, _record=record)
        metrics = classifier._evaluate(self.datasets(classifier, labelled=True))
        table = "\n".join(f"{name:15} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)
