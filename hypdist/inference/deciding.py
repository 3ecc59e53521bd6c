"""What `calibrate` does: it fits the scores, and then a decision rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from hypdist.choices import Json
from hypdist.data.batches import Dataset
from hypdist.errors import UsageError
from hypdist.inference import calibrating, thresholds
from hypdist.inference.metrics import require_known
from hypdist.inference.ranker import Ranker

DEFAULT_TARGET = 0.95
"""The target precision when back-off is asked for without one."""
_SHOWN = (0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
"""The thresholds for which the summary's table gives the accepted share and the precision."""


class Result(NamedTuple):
    ranker: Ranker
    """With the new calibration."""
    summary: dict[str, Json]

    def require_target(self) -> None:
        target = self.summary["target_precision"]
        if target is not None and self.summary["threshold"] is None:
            raise UsageError(
                f"these {self.summary['rows']:,} rows cannot support a precision of {target:g}: no "
                f"threshold reaches it with {1 - thresholds.RISK:.1%} confidence, which takes at least "
                f"{thresholds.least_rows(target):,} accepted answers with no error. Give more rows or a "
                "lower target; nothing was changed"
            )


def calibrated(ranker: Ranker, datasets: Sequence[Dataset], target: float | None, back_off: bool) -> Result:
    """Calibrates the scores, and fits a rule whose decisions have the `target` precision, if there is one.

    If the rows cannot support the target, the result has no rule, and its `require_target` raises.
    """
    target = DEFAULT_TARGET if back_off and target is None else target
    if target is not None and not 0 < target < 1:
        raise UsageError(f"target_precision must be above 0 and below 1, such as 0.95, not {target}")
    if back_off and ranker.record.hierarchy is None:
        raise UsageError("back-off needs a hierarchy, and this model has none; pass --hierarchy")
    # Numbered labels are not checked: their `names` are a range, which may hold many that no row has.
    if not any(isinstance(dataset.names, range) for dataset in datasets):
        names = {name for dataset in datasets for name in dataset.names}
        require_known(names, ranker.record.classes, "the rows to calibrate on")

    calibration = calibrating.fit(ranker, datasets)
    ranker = ranker.with_calibration(calibration)
    outcomes = thresholds.Outcomes.of(ranker, datasets, back_off)
    rule = None if target is None else outcomes.rule(target)
    eligible = outcomes.eligible(rule.accepts_unknown_words if rule else True)
    summary: dict[str, Json] = {"rows": calibration.rows, "target_precision": target, "threshold": None}
    if rule:
        point = eligible.point(rule.threshold)
        summary |= {
            "threshold": rule.threshold,
            "accepted": point.accepted,
            "accepted_precision": point.precision,
        }
    if calibration.several_labels:
        summary["f1_threshold"], summary["f1/micro"] = outcomes.best_for_f1()
    shown = {*_SHOWN, rule.threshold} if rule else set(_SHOWN)
    points = map(eligible.point, sorted(shown, reverse=True))
    summary["table"] = [point._asdict() for point in points if not math.isnan(point.precision)]
    return Result(ranker.with_calibration(dataclasses.replace(calibration, rule=rule)), summary)
