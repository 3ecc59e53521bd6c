"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from hypdist.choices import FALSE_ACCEPTS
from hypdist.cli.arguments import Flag, Querying, WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Querying, WithHierarchy):
    """Measure a run's precision, recall and more, ranking all classes."""

    json: Flag = False
    """Print one JSON object."""
    filter: Path | None = None
    """Lines of a row's number from 0 and a label, which that row's ranking leaves out."""
    open_set: Flag = False
    """Compare the rows with each other, by the head's distance. Their classes may be new."""
    far: tuple[float, ...] = FALSE_ACCEPTS
    """The false-accept rates at which an open set's verification is measured."""

    def run(self) -> None:
        from hypdist.data.exclusions import Pairs
        from hypdist.inference import open_set

        if self.open_set and (self.filter or self.hierarchy):
            raise UsageError("an open set ranks no classes, so --filter and --hierarchy have no effect")
        if self.far != FALSE_ACCEPTS and not self.open_set:
            raise UsageError("--far has no effect without --open-set")
        pairs, ranker = self.filter and Pairs.read(self.filter), self.load()
        datasets = (inputs := self.inputs(ranker)).of_file(self.file)
        if self.open_set:
            metrics = open_set.evaluate(ranker, datasets, self.far)
        else:
            metrics = ranker.evaluate(
                pairs.applied(datasets, ranker.record.classes, inputs.reading) if pairs else datasets
            )
        table = "\n".join(f"{name:15} {round(value, 4)}" for name, value in metrics.items())
        write_result(json.dumps(metrics) if self.json else table)
