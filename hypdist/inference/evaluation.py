"""All that `eval` measures: the ranking, the scores, and the decisions."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hypdist.choices import RANKS
from hypdist.data.batches import Dataset
from hypdist.data.rows import Label
from hypdist.errors import UsageError, require_fraction
from hypdist.inference.answers import MOST_LABELS
from hypdist.inference.metrics import Metrics, are_right, hits_of
from hypdist.inference.ranker import Ranker

BINS = 10
"""Of equal width, for the calibration error."""


class Best(NamedTuple):
    """For each of some rows: its index in its data set, its best class, the score, and if it is right."""

    rows: np.ndarray
    ids: np.ndarray
    scores: np.ndarray
    right: np.ndarray


class ClassCounts(NamedTuple):
    """For each label: how many rows have it, how many are predicted to have it, and how many are both.

    It lists the labels that are true or predicted at least once. Those that the model lacks come last.
    """

    labels: list[Label]
    rows: np.ndarray
    predicted: np.ndarray
    right: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / (self.rows + self.predicted)


class Evaluation:
    """Accumulates `eval`'s metrics over data sets. It keeps only a few numbers for each class and row.

    F1 counts the labels that score at least `threshold`. Without one, it counts each row's best label, or
    for a model of several labels a row those that score at least 0.5.
    """

    def __init__(self, ranker: Ranker, ranks: Sequence[int] = RANKS, threshold: float | None = None) -> None:
        if not ranks or min(ranks) < 1:
            raise UsageError(f"k must be one or more positive numbers, not {list(ranks)}")
        require_fraction(threshold=threshold or 0)
        self._ranker, self.classes = ranker, ranker.record.classes
        self._metrics = Metrics(self.classes, ranker.record.hierarchy, ranks=ranks)
        self.threshold = 0.5 if threshold is None and self.classes.several_a_row else threshold
        self._depth = max(*ranks, 1 if self.threshold is None else MOST_LABELS)
        # For each class, the three counts of `ClassCounts`.
        self._rows, self._predicted, self._right = np.zeros((3, len(self.classes)), np.int64)
        self._unknown = collections.Counter[str]()  # For each label that the model lacks, its count of rows.
        self._decisions = collections.Counter[str]()
        self._best: list[Best] = []

    def add(self, dataset: Dataset) -> list[Best]:
        """Measures the labelled rows, and returns their best classes, batch by batch."""
        dataset = dataset.labelled()
        self._metrics.skip(dataset.unlabelled)
        found = list(self._batches(dataset))
        self._best += found
        return found

    def _batches(self, dataset: Dataset) -> Iterator[Best]:
        answerer = self._ranker.answerer
        for rows, ranked in self._ranker.rank(dataset, answerer.depth(self._depth)):
            scores, hits = answerer.scores(ranked), hits_of(dataset, rows, ranked.ids)
            self._metrics.add(dataset, rows, ranked.ids)
            self._count(dataset, rows, ranked.ids, scores, hits)
            if answerer.rule:
                accepted = answerer.accepted(ranked, scores, answerer.rule)
                self._decisions.update(
                    rows=len(np.unique(accepted.rows)),
                    answers=len(accepted.rows),
                    right=int(are_right(dataset, rows, accepted, answerer.hierarchy).sum()),
                    ancestors=int(np.sum(accepted.answers < 0)),
                )
            yield Best(rows, ranked.ids[:, 0].copy(), scores[:, 0].copy(), hits[:, 0].copy())

    def _count(
        self, dataset: Dataset, rows: np.ndarray, ids: np.ndarray, scores: np.ndarray, hits: np.ndarray
    ) -> None:
        """Adds a batch to the counts for each class, from which F1 is computed."""
        _, entries = dataset.labels.entries(rows)
        name_ids = dataset.labels.values[entries]
        truths = dataset.class_ids[name_ids]
        np.add.at(self._rows, truths[truths >= 0], 1)
        self._unknown.update(str(dataset.names[index]) for index in name_ids[truths < 0])
        most_predicted = 1 if self.threshold is None else MOST_LABELS
        is_predicted = (ids >= 0) & (scores >= (self.threshold or 0))
        is_predicted[:, most_predicted:] = False
        np.add.at(self._predicted, ids[is_predicted], 1)
        np.add.at(self._right, ids[is_predicted & hits], 1)

    def best(self) -> Best:
        """Of all rows so far."""
        return Best(*map(np.concatenate, zip(*self._best, strict=True)))

    def class_counts(self) -> ClassCounts:
        ids, none = np.flatnonzero(self._rows + self._predicted), np.zeros(len(self._unknown), np.int64)
        return ClassCounts(
            [*(self.classes.labels[index] for index in ids.tolist()), *self._unknown],
            np.append(self._rows[ids], np.fromiter(self._unknown.values(), np.int64)),
            np.append(self._predicted[ids], none),
            np.append(self._right[ids], none),
        )

    def result(self) -> dict[str, float]:
        ranking, counts, best = self._metrics.result(), self.class_counts(), self.best()
        found = {
            "f1/micro": float(2 * counts.right.sum() / (counts.rows.sum() + counts.predicted.sum())),
            "f1/macro": float(counts.f1.mean()),
            "calibration_error": calibration_error(best.scores, best.right),
        }
        if rule := self._ranker.answerer.rule:
            found["accepted"] = self._decisions["rows"] / len(best.rows)
            if self._decisions["answers"]:
                found["accepted_precision"] = self._decisions["right"] / self._decisions["answers"]
            if rule.back_off:
                found["backed_off"] = self._decisions["ancestors"] / len(best.rows)
        # `ranking` has ratios (floats) and counts (ints). The keys' order is: ratios, `found`, counts.
        ratios = {name: value for name, value in ranking.items() if isinstance(value, float)}
        return ratios | found | ranking


def bins_of(scores: np.ndarray) -> np.ndarray:
    return np.minimum((scores * BINS).astype(int), BINS - 1)


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """How far the scores are from their accuracy, on average over the rows, within bins of the score."""
    return float(np.abs(np.bincount(bins_of(scores), scores - right)).sum() / len(scores))
