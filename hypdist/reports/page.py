"""The report's page. It is one file, which loads nothing from elsewhere."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import numpy as np

from hypdist.data.rows import Label
from hypdist.inference.evaluation import BINS, Best, Evaluation, bins_of

if TYPE_CHECKING:
    from hypdist.reports.errors import Error

SIGNATURE = '<meta name="generator" content="hypdist">'
_HEADLINES = {
    "p@1": "best label right",
    "r@5": "recall in the top 5",
    "f1/micro": "micro F1",
    "f1/macro": "macro F1",
    "calibration_error": "calibration error",
    "accepted": "rows accepted",
    "accepted_precision": "decisions right",
}
_CONFUSIONS, _EXAMPLES, _CONFIDENT = 25, 3, 50
"""How many the page shows."""
_NAME_LENGTH = 120


class ClassRow(NamedTuple):
    """The columns of classes.csv."""

    label: Label
    name: str
    rows: int
    predicted: int
    right: int
    precision: float | None
    recall: float | None
    f1: float | None
    training_rows: int | None


class Confusion(NamedTuple):
    label: Label
    predicted: Label | None
    rows: int
    examples: list[Error]


def render(
    title: str,
    metrics: Mapping[str, float],
    evaluation: Evaluation,
    threshold: float | None,
    classes: list[ClassRow],
    errors: list[Error],
    names: Mapping[Label | None, str],
) -> str:
    """`errors` come with the most confident first."""
    files = importlib.resources.files("hypdist.reports")
    script, best = files.joinpath("page.js").read_text(encoding="utf-8"), evaluation.best()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.from_string(files.joinpath("page.html").read_text(encoding="utf-8")).render(
        title=title,
        headlines={words: metrics[name] for name, words in _HEADLINES.items() if name in metrics},
        metrics=metrics,
        f1_threshold=evaluation.threshold,
        reliability=_reliability(best),
        coverage=_precision_by_coverage(best),
        rule_coverage=None if threshold is None else float(np.mean(best.scores >= threshold)),
        # The script draws only the rows in view, from these columns.
        classes={
            "label": [str(row.label) for row in classes],
            "name": [row.name[:_NAME_LENGTH] for row in classes],
            **{name: [getattr(row, name) for row in classes] for name in ("rows", "predicted", "right")},
        },
        other_classes=len(evaluation.classes)
        - int(np.sum(evaluation.classes.ids([row.label for row in classes]) >= 0)),
        confusions=_confusions(errors),
        confident=errors[:_CONFIDENT],
        error_count=len(errors),
        names=names,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _reliability(best: Best) -> list[tuple[float, float, int]]:
    """For each bin that has rows: their mean score, their accuracy and their count."""
    bins = bins_of(best.scores)
    counts, scores, right = (np.bincount(bins, weights, BINS) for weights in (None, best.scores, best.right))
    return [
        (scores[at] / counts[at], right[at] / counts[at], int(counts[at])) for at in np.flatnonzero(counts)
    ]


def _precision_by_coverage(best: Best) -> list[tuple[float, float]]:
    """If the rows with the highest scores are accepted: their share, and how many of them are right."""
    right = np.cumsum(best.right[np.argsort(-best.scores, kind="stable")])
    counts = np.unique(np.ceil(np.arange(1, 101) / 100 * len(right)).astype(int))
    return [(count / len(right), right[count - 1] / count) for count in counts]


def _confusions(errors: list[Error]) -> list[Confusion]:
    pairs: dict[tuple[Label, Label | None], list[Error]] = collections.defaultdict(list)
    for error in errors:
        for label in error.labels:
            pairs[label, error.predicted].append(error)
    commonest = sorted(pairs.items(), key=lambda pair: -len(pair[1]))[:_CONFUSIONS]
    return [Confusion(*pair, len(found), found[:_EXAMPLES]) for pair, found in commonest]
