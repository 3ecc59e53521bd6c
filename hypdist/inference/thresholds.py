"""Choosing the threshold of a decision rule, so that its precision holds on new rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from hypdist.data.batches import Dataset
from hypdist.data.rows import KNOWN_PIECES
from hypdist.inference.answers import Answerer, Candidates
from hypdist.inference.metrics import are_right
from hypdist.inference.ranker import Ranker
from hypdist.model.scores import DecisionRule

RISK = 0.025
"""The chance, at most, that a rule's precision on new rows is below its target."""
_STEPS = 200
"""How many thresholds are tried. They are evenly spaced quantiles of the candidates' scores."""


class Point(NamedTuple):
    """How a threshold does on some rows."""

    threshold: float
    accepted: float
    """The share of the rows that get a decision."""
    precision: float


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What each threshold would have decided for some labelled rows, and whether that is right."""

    candidates: Candidates
    right: np.ndarray
    familiarity: np.ndarray
    """Of each row."""
    labels: int
    """How many the rows have in all."""
    back_off: bool

    @classmethod
    def of(cls, ranker: Ranker, datasets: Sequence[Dataset], back_off: bool) -> Outcomes:
        answerer: Answerer = ranker.answerer
        parts, right, familiarity, count, labels = [], [], [], 0, 0
        for dataset in map(Dataset.labelled, datasets):
            for rows, ranked in ranker.rank(dataset, answerer.depth_of_rule(back_off)):
                found = answerer.candidates(ranked, answerer.scores(ranked), back_off)
                right.append(are_right(dataset, rows, found, answerer.hierarchy))
                parts.append(found._replace(rows=found.rows + count))
                familiarity.append(ranked.familiarity)
                count, labels = count + len(rows), labels + int(dataset.labels.lengths(rows).sum())
        candidates = Candidates(*map(np.concatenate, zip(*parts, strict=True)))
        return cls(candidates, np.concatenate(right), np.concatenate(familiarity), labels, back_off)

    def where(self, chosen: np.ndarray) -> Outcomes:
        """With only these candidates."""
        return dataclasses.replace(self, candidates=self.candidates.where(chosen), right=self.right[chosen])

    def eligible(self, accepts_unknown_words: bool) -> Outcomes:
        """With only the candidates of the rows whose input is familiar enough for such a rule."""
        return self.where(self.candidates.are_eligible(self.familiarity, accepts_unknown_words))

    def counts(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At each threshold: how many answers are accepted, and how many of those are right."""
        return self._sums(thresholds, np.ones(len(self.right), int)), self._sums(thresholds, self.right)

    def _sums(self, thresholds: np.ndarray, values: np.ndarray) -> np.ndarray:
        """At each threshold, the sum of the accepted candidates' values."""

        def below(ends: np.ndarray) -> np.ndarray:
            order = np.argsort(ends)
            return np.append(0, np.cumsum(values[order]))[np.searchsorted(ends[order], thresholds)]

        # Accepted are those with low < threshold, less those that also have high < threshold.
        return below(self.candidates.low) - below(self.candidates.high)

    def point(self, threshold: float) -> Point:
        (accepted,), (right,) = self.counts(np.array([threshold]))
        rows = len(np.unique(self.candidates.at(threshold).rows))
        return Point(threshold, rows / len(self.familiarity), float(right / accepted) if accepted else np.nan)

    def thresholds(self) -> np.ndarray:
        """Those worth trying, the highest first. They do not depend on the labels."""
        scores = self.candidates.high
        if not len(scores):
            return scores
        # A row may have dozens of candidates. Spend the steps on those that score at least as high as the
        # best classes: three a row, on average. Ancestors, which mostly score near 1, come on top of that.
        of_classes = np.sort(scores[self.candidates.answers >= 0])[::-1][: 3 * len(self.familiarity)]
        some = scores[scores >= of_classes.min(initial=scores.max())]
        quantiles = np.unique(np.quantile(some, np.linspace(0, 1, _STEPS + 1), method="lower"))[::-1]
        # Just below each, so that a row that was accepted here still is if its score is rounded differently.
        return quantiles * (1 - 1e-5)

    def best_for_f1(self) -> tuple[float, float]:
        """The threshold on the classes' scores with the best micro F1, and that F1."""
        classes, thresholds = self.where(self.candidates.answers >= 0), np.arange(1, 100) / 100
        accepted, right = classes.counts(thresholds)
        f1 = 2 * right / (accepted + self.labels)
        ties = np.flatnonzero(f1 == f1.max())
        return float(thresholds[ties[len(ties) // 2]]), float(f1.max())

    def rule(self, target: float) -> DecisionRule | None:
        """The rule that accepts most, of those that these rows show to reach this precision, or None.

        Texts with known parts of words but no known word are eligible only if, taken alone, they reach the
        precision at some threshold.
        """
        unknown = self.where(self.familiarity[self.candidates.rows] == KNOWN_PIECES)
        accepts_unknown_words = unknown._lowest_threshold(target) is not None
        threshold = self.eligible(accepts_unknown_words)._lowest_threshold(target)
        if threshold is None:
            return None
        return DecisionRule(threshold, target, self.back_off, accepts_unknown_words)

    def _lowest_threshold(self, target: float) -> float | None:
        """By Learn-then-Test (Angelopoulos et al. 2021), with a fixed sequence of exact binomial tests.

        It lowers the threshold until a test fails, and gives the last one that passed, or None. The highest
        thresholds accept too few answers to pass, so it starts where a pass is likeliest if the scores are
        true probabilities. That choice does not look at the labels, so the tests stay valid.
        """
        thresholds = self.thresholds()
        accepted, right = self.counts(thresholds)
        if not (is_enough := accepted >= least_rows(target)).any():
            return None
        # The margin over the target if the scores are true probabilities, in proportion to a z-score.
        expected_right = self._sums(thresholds, self.candidates.high)
        promised = (expected_right - target * accepted) / np.sqrt(np.maximum(accepted, 1))
        start = int(np.where(is_enough, promised, -np.inf).argmax())
        # The chance of so few errors, if the precision were only the target.
        p_values = scipy.special.bdtr(accepted - right, accepted, 1 - target)
        passed = int(np.cumprod(p_values[start:] <= RISK).sum())
        return float(thresholds[start + passed - 1]) if passed else None


def least_rows(target: float) -> int:
    """How many must be accepted, all of them right, for any test to pass."""
    return int(np.ceil(np.log(RISK) / np.log(target)))
