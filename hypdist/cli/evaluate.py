"""`hypdist eval`."""

from __future__ import annotations

import dataclasses
import json

import tyro

from hypdist.cli.arguments import File, Run
from hypdist.data.tsv import read_examples
from hypdist.training import load
from hypdist.training.config import Placement


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Placement):
    """Measure a run's precision and recall, ranking all classes."""

    run_dir: Run
    """The run folder."""
    file: File
    """A tab-separated file with `label` and `text` columns."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""

    def run(self) -> None:
        examples = read_examples(self.file)
        metrics = load(self.run_dir, mesh=self.make_mesh()).evaluate(examples.texts, examples.labels)
        table = "\n".join(f"{name:14}{round(value, 4)}" for name, value in metrics.items())
        print(json.dumps(metrics) if self.json else table)
