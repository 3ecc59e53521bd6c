"""`hypdist calibrate`."""

from __future__ import annotations

import dataclasses
import json

from hypdist.choices import Json
from hypdist.cli.arguments import Flag, Querying, Ranking, WithHierarchy
from hypdist.cli.reporting import write_result
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calibrate(Querying, WithHierarchy, Ranking):
    """Calibrate the probabilities on held-out labelled rows, and choose which answers to accept."""

    target_precision: float | None = None
    """The share of accepted answers that must be right, such as 0.95. predict then says which it accepts."""
    back_off: Flag = False
    """If no class is likely enough, answer with the deepest ancestor that is. Default precision: 0.95."""
    json: Flag = False
    """Print one JSON object."""

    def run(self) -> None:
        from hypdist.inference.deciding import calibrated
        from hypdist.runs.exports import store_calibration
        from hypdist.runs.folder import RunFolder
        from hypdist.sharding.peers import on_leader

        if self.add_classes:
            raise UsageError(
                "the folder lacks the added classes; export it with them, and calibrate the export"
            )
        ranker = self.load()
        datasets = list(self.inputs(ranker).of_file(self.file))
        result = calibrated(ranker, datasets, self.target_precision, self.back_off)
        write_result(json.dumps(result.summary) if self.json else _text(result.summary))
        result.require_target()  # After printing, so that the user sees which precisions are within reach.
        on_leader(lambda: store_calibration(RunFolder(self.run_dir), result.ranker.record))


def _text(summary: dict[str, Json]) -> str:
    lines = [f"On {summary['rows']:,} rows:", "", "threshold  accepted  precision"]
    for point in summary["table"]:
        mark = "  <- the rule" if point["threshold"] == summary["threshold"] else ""
        lines.append(f"{point['threshold']:9.4f}  {point['accepted']:8.1%}  {point['precision']:9.1%}{mark}")
    lines.append("")
    if "f1_threshold" in summary:
        lines.append(
            f"For the best micro F1, {summary['f1/micro']:.3f} here, use --threshold "
            f"{summary['f1_threshold']:g}."
        )
    if summary["threshold"] is not None:
        lines.append(
            f"predict now gives a decision for about {summary['accepted']:.0%} of the rows. With 97.5% "
            f"confidence, at least {100 * summary['target_precision']:g}% of the decisions are right, on "
            "rows like these."
        )
    elif summary["target_precision"] is None:
        lines.append("The scores are calibrated. For decisions too, pass --target-precision.")
    return "\n".join(lines).rstrip()
