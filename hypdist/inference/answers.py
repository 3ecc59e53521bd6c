"""From the best classes to answers: scores, and a decision. It needs only NumPy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import KNOWN_PIECES, KNOWN_WORDS, Label
from hypdist.errors import UsageError
from hypdist.model.scores import Calibration, DecisionRule, Evidence, ScoreMap

LEAST_RANKED = 5
"""Fewer classes are never ranked, so that all small values of k share one compiled program."""
MOST_LABELS = 32
"""How many of a row's best classes may be among its labels, where it may have several."""
SUMMED = 50
"""How many of a row's best classes have their scores summed into those of their ancestors, for back-off."""

Decision = Label | list[Label] | None


class Ranked(NamedTuple):
    """Some rows' k best classes, best first, with all that their scores and decisions depend on."""

    log_p: np.ndarray
    """(rows, k): log_softmax(sharpness · logits) at these classes. Sharpness is the inverse temperature."""
    ids: np.ndarray
    """(rows, k): the class ids, padded with −1 where exclusions leave fewer than k."""
    logsumexp: np.ndarray
    """(rows, 1): of the same scaled logits, over all classes."""
    familiarity: np.ndarray
    """(rows,): how much of each row's input the model knows, from `KNOWN_NOTHING` to `KNOWN_WORDS`."""
    has_own_class: np.ndarray
    """(rows,): whether --exclude-own-class left a class out because it has the same text as the row."""

    @property
    def evidence(self) -> Evidence:
        columns = self.log_p, self.logsumexp, self.has_own_class[:, None]
        return Evidence(*(column.astype(np.float64) for column in columns))

    def first(self, k: int) -> Ranked:
        return self._replace(log_p=self.log_p[:, :k], ids=self.ids[:, :k])

    @classmethod
    def joined(cls, parts: Sequence[Ranked]) -> Ranked:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _Pair(NamedTuple):
    labels: list[Label]
    scores: list[float]


class Prediction(_Pair):
    """A row's best labels and their probabilities. It unpacks as those two."""

    decision: Decision = None
    """With a decision rule: a label, an ancestor, a list of labels, or None for a row to review."""


class Candidates(NamedTuple):
    """The possible decisions for some rows, at every threshold at once. Each entry is one answer for one row.

    A rule with threshold t accepts the entries with low < t ≤ high.
    """

    rows: np.ndarray
    """The position of each entry's row among the rows that were ranked, not its index in the data set."""
    answers: np.ndarray
    """A class's id, or for an ancestor ~node: the bitwise not of its node's id, and so a negative number."""
    low: np.ndarray
    """For an ancestor, the best score of the answers that are preferred to it. For a class, −1."""
    high: np.ndarray
    """The answer's own score."""

    def where(self, chosen: np.ndarray) -> Candidates:
        return Candidates(*(column[chosen] for column in self))

    def at(self, threshold: float) -> Candidates:
        return self.where((self.low < threshold) & (threshold <= self.high))

    def are_eligible(self, familiarity: np.ndarray, accepts_unknown_words: bool) -> np.ndarray:
        """For each entry, whether the model knows enough of its row's input to give a decision."""
        return familiarity[self.rows] >= (KNOWN_PIECES if accepts_unknown_words else KNOWN_WORDS)


@dataclasses.dataclass(frozen=True)
class Answerer:
    """Turns ranked class ids into labels, their probabilities and, with a rule, decisions."""

    labels: Sequence[Label]
    score_map: ScoreMap
    hierarchy: Hierarchy | None = None

    @property
    def rule(self) -> DecisionRule | None:
        return self.score_map.rule if isinstance(self.score_map, Calibration) else None

    @property
    def several_labels(self) -> bool:
        return isinstance(self.score_map, Calibration) and self.score_map.several_labels

    def depth(self, k: int) -> int:
        """How many classes must be ranked to give k labels, and a decision."""
        for_rule = self.depth_of_rule(self.rule.back_off) if self.rule else 1
        return min(max(k, LEAST_RANKED, for_rule), len(self.labels))

    def depth_of_rule(self, back_off: bool) -> int:
        """How many of a row's best classes a decision depends on."""
        if back_off:
            return SUMMED
        return MOST_LABELS if self.several_labels else 1

    def scores(self, ranked: Ranked) -> np.ndarray:
        is_class = ranked.ids >= 0
        with np.errstate(invalid="ignore"):
            scores = self.score_map.scores(ranked.evidence)
        if not np.isfinite(scores[is_class]).all() or np.isnan(ranked.logsumexp).any():
            raise UsageError(
                "an example's scores are not finite; look for huge or missing values among its features"
            )
        return np.where(is_class, scores, 0)

    def predictions(self, ranked: Ranked, k: int, threshold: float = 0.0) -> Iterator[Prediction]:
        scores = self.scores(ranked)
        ids = np.where(scores >= threshold, ranked.ids, -1)[:, :k]
        decisions = self._decisions(ranked, scores)
        for row, probabilities, decision in zip(ids.tolist(), scores[:, :k].tolist(), decisions, strict=True):
            labels = [self.labels[index] for index in row if index >= 0]
            prediction = Prediction(labels, probabilities[: len(labels)])
            prediction.decision = decision
            yield prediction

    def _decisions(self, ranked: Ranked, scores: np.ndarray) -> list[Decision]:
        accepted: list[list[Label]] = [[] for _ in scores]
        if self.rule:
            rows, answers, *_ = self.accepted(ranked, scores, self.rule)
            for row, answer in zip(rows.tolist(), answers.tolist(), strict=True):
                accepted[row].append(self.label_of(answer))
        if self.several_labels:
            return [labels or None for labels in accepted]
        return [labels[0] if labels else None for labels in accepted]

    def accepted(self, ranked: Ranked, scores: np.ndarray, rule: DecisionRule) -> Candidates:
        """The candidates at the rule's threshold, for the rows whose input is familiar enough."""
        found = self.candidates(ranked, scores, rule.back_off).at(rule.threshold)
        return found.where(found.are_eligible(ranked.familiarity, rule.accepts_unknown_words))

    def label_of(self, answer: int) -> Label:
        if answer >= 0:
            return self.labels[answer]
        assert self.hierarchy is not None
        return self._class_of_node.get(~answer, self.hierarchy.names[~answer])

    def candidates(self, ranked: Ranked, scores: np.ndarray, back_off: bool) -> Candidates:
        """The classes; and with `back_off`, where no class is sure enough, the deepest ancestor that is."""
        ids = ranked.ids
        rows, places = np.nonzero(ids[:, : self.depth_of_rule(back_off=False)] >= 0)
        classes = Candidates(rows, ids[rows, places], np.full(len(rows), -1.0), scores[rows, places])
        if not back_off:
            return classes
        assert isinstance(self.score_map, Calibration)
        # `scores` are capped at the best class's, to keep their order. Sums need them without that cap.
        uncapped = self.score_map.unordered(ranked.evidence)[:, :SUMMED]
        ancestors = self._ancestors(ids[:, :SUMMED], uncapped)
        return Candidates(*map(np.concatenate, zip(classes, ancestors, strict=True)))

    def _ancestors(self, ids: np.ndarray, scores: np.ndarray) -> Candidates:
        """The ancestors of the ranked classes, each with the thresholds at which it is its row's answer.

        A node's score combines those of the ranked classes at or below it. A row prefers its best class, then
        deeper nodes, then those with higher scores. It takes the first of them that reaches the threshold.
        """
        assert self.hierarchy is not None
        node_count = len(self.hierarchy.names)
        rows, places = np.nonzero((ids >= 0) & (self._nodes[ids] >= 0))
        # Each class adds its score to its own node and to all above it. Group these terms by (row, node).
        sources, above, steps = self.hierarchy.climb(self._nodes[ids[rows, places]])
        pairs, pair_of_term = np.unique(rows[sources] * node_count + above, return_inverse=True)
        terms = scores[rows, places][sources]
        if self.several_labels:  # The chance that any is right, if they are independent.
            sums = -np.expm1(np.bincount(pair_of_term, np.log1p(-np.minimum(terms, 1 - 1e-12))))
        else:
            sums = np.bincount(pair_of_term, terms)

        rows, nodes = np.divmod(pairs, node_count)
        order = np.lexsort((-sums, -self.hierarchy.depths[nodes], rows))  # By row, and then by preference.
        is_above_a_class = np.bincount(pair_of_term, steps) > 0
        order = order[is_above_a_class[order] & ~self._covers_all_classes[nodes[order]]]
        rows, nodes, sums = rows[order], nodes[order], sums[order]

        # A node answers only at thresholds that neither its row's best class nor an earlier node reaches.
        low = np.maximum(scores[rows, 0], _highest_earlier(sums, rows))
        return Candidates(rows, ~nodes, low, sums).where(low < sums)

    @functools.cached_property
    def _nodes(self) -> np.ndarray:
        """Each class's node in the hierarchy, or −1 if it has none."""
        assert self.hierarchy is not None
        return self.hierarchy.nodes(self.labels)

    @functools.cached_property
    def _class_of_node(self) -> dict[int, Label]:
        return dict(zip(self._nodes.tolist(), self.labels, strict=True))

    @functools.cached_property
    def _covers_all_classes(self) -> np.ndarray:
        """For each node, whether every class in the hierarchy lies below it. Such a node is no answer."""
        assert self.hierarchy is not None
        nodes = self._nodes[self._nodes >= 0]
        return np.bincount(self.hierarchy.climb(nodes)[1], minlength=len(self.hierarchy.names)) == len(nodes)


def _highest_earlier(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each entry, the highest score of the entries before it in its row, or 0. `rows` is ascending."""
    places = np.arange(len(rows))
    # The scores are below 2, so adding twice the row's number makes one running maximum restart in each row.
    running_maximum = np.maximum.accumulate(scores + 2 * rows)
    is_new_maximum = np.diff(running_maximum, prepend=-1) > 0
    place_of_maximum = np.maximum.accumulate(np.where(is_new_maximum, places, 0))
    best_earlier = np.roll(place_of_maximum, 1)
    has_earlier = (places > 0) & (rows[best_earlier] == rows)
    return np.where(has_earlier, scores[best_earlier], 0)
