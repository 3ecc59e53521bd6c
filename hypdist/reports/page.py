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
"""A line near the top of page.html, by which `require_room` recognises an earlier report."""
_HEADLINES = {
    "p@1": "best label right",
    "r@5": "top-5 recall",
    "f1/micro": "micro F1",
    "f1/macro": "macro F1",
    "calibration_error": "calibration error",
    "accepted": "rows accepted",
    "accepted_precision": "decisions right",
}
_CONFUSIONS_SHOWN = 25
_EXAMPLES_PER_CONFUSION = 3
_CONFIDENT_ERRORS_SHOWN = 50
_NAME_LENGTH = 120


class ClassRow(NamedTuple):
    """One row of classes.csv, whose columns are these fields.

    Of the evaluated file's rows, `rows` have the label, `predicted` are predicted to have it, and `right` are
    both. A ratio is None where it would divide by zero.
    """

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
    """A true label and a wrong prediction for it, with how many rows have the pair and a few of those."""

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
    """Returns the page's HTML. `errors` must be sorted with the most confident first.

    `classes` holds the rows of the table of classes. `names` maps a label to the text shown beside it.

    `threshold` is the score from which the model's decision rule accepts a prediction, and is marked on the
    plot of precision and coverage. It is not `evaluation.threshold`, which says which labels count as
    predicted in F1 and in the table of classes.
    """
    files = importlib.resources.files("hypdist.reports")
    script = files.joinpath("page.js").read_text(encoding="utf-8")
    best = evaluation.best()
    # The table also lists labels that the model lacks, whose id is -1.
    listed_model_classes = int(np.sum(evaluation.classes.ids([row.label for row in classes]) >= 0))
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
        # The page embeds these columns as JSON, and page.js builds the table of classes from them.
        classes={
            "label": [str(row.label) for row in classes],
            "name": [row.name[:_NAME_LENGTH] for row in classes],
            **{name: [getattr(row, name) for row in classes] for name in ("rows", "predicted", "right")},
        },
        other_classes=len(evaluation.classes) - listed_model_classes,
        confusions=_confusions(errors),
        confident=errors[:_CONFIDENT_ERRORS_SHOWN],
        error_count=len(errors),
        names=names,
        script=script,
        # The page's Content-Security-Policy lets only the script with this hash run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _reliability(best: Best) -> list[tuple[float, float, int]]:
    """The reliability plot: for each bin of scores that has rows, their mean score, accuracy and count."""
    bins = bins_of(best.scores)
    counts = np.bincount(bins, minlength=BINS)
    score_sums = np.bincount(bins, weights=best.scores, minlength=BINS)
    right = np.bincount(bins, weights=best.right, minlength=BINS)
    return [
        (score_sums[at] / counts[at], right[at] / counts[at], int(counts[at]))
        for at in np.flatnonzero(counts)
    ]


def _precision_by_coverage(best: Best) -> list[tuple[float, float]]:
    """Points (coverage, precision) from accepting the 1%, 2%, ..., 100% of rows with the highest scores."""
    right_so_far = np.cumsum(best.right[np.argsort(-best.scores, kind="stable")])
    total = len(right_so_far)
    accepted_counts = np.unique(np.ceil(np.arange(1, 101) / 100 * total).astype(int))
    return [(count / total, right_so_far[count - 1] / count) for count in accepted_counts]


def _confusions(errors: list[Error]) -> list[Confusion]:
    """The commonest pairs of a true label and a wrong prediction. A row counts for each of its labels."""
    errors_by_pair: dict[tuple[Label, Label | None], list[Error]] = collections.defaultdict(list)
    for error in errors:
        for label in error.labels:
            errors_by_pair[label, error.predicted].append(error)
    commonest = sorted(errors_by_pair.items(), key=lambda item: -len(item[1]))[:_CONFUSIONS_SHOWN]
    return [
        Confusion(label, predicted, rows=len(found), examples=found[:_EXAMPLES_PER_CONFUSION])
        for (label, predicted), found in commonest
    ]
