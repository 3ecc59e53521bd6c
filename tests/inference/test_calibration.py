"""Scores and decision rules, on made-up logits whose true probabilities are known."""

import numpy as np
import pytest
import scipy.special

from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import KNOWN_NOTHING, KNOWN_PIECES, KNOWN_WORDS
from hypdist.inference import calibrating
from hypdist.inference.answers import Answerer, Candidates, Ranked
from hypdist.inference.evaluation import calibration_error
from hypdist.inference.thresholds import Outcomes
from hypdist.model.scores import Calibration, DecisionRule

IDENTITY = {"sharpness": 1.0, "best": [0, 1, 1, 0, 0, 0], "others": [1.0], "several_labels": False, "rows": 1}


def ranked(logits, k=None):
    ids = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    total = scipy.special.logsumexp(logits, axis=1, keepdims=True)
    return Ranked(
        np.take_along_axis(logits, ids, 1) - total,
        ids,
        total,
        np.full(len(logits), KNOWN_WORDS),
        np.zeros(len(logits)),
    )


def hits(marks, found):
    return np.take_along_axis(marks, found.ids, 1)


@pytest.mark.parametrize("distortion", [0.4, 2.5])
def test_a_distorted_softmax_is_put_right(distortion):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(6000, 30))
    marks = np.eye(30, dtype=bool)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    seen = ranked(distortion * logits[:3000], 5)
    sharpness = calibrating._sharpness(seen, hits(marks[:3000], seen))
    assert sharpness * distortion == pytest.approx(1, abs=0.08)
    seen, new = (
        ranked(sharpness * distortion * part, k) for part, k in ((logits[:3000], 5), (logits[3000:], 30))
    )
    calibration = calibrating.fitted(seen, hits(marks[:3000], seen), sharpness, several=False, unknown=0)
    scores = calibration.scores(new.evidence)
    truth = np.take_along_axis(scipy.special.softmax(logits[3000:], axis=1), new.ids, 1)
    assert np.abs(scores - truth)[:, :3].mean() < 0.015
    assert (np.diff(scores, axis=1) <= 0).all() and scores.sum(axis=1).max() <= 1 + 1e-9
    np.testing.assert_array_equal(
        calibration.scores(new.evidence._replace(log_p=new.log_p[:, :2])), scores[:, :2]
    )


def test_with_several_labels_each_score_is_its_own_labels():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(4000, 20)) - 5
    marks, found = rng.random(logits.shape) < scipy.special.expit(logits), ranked(logits)
    calibration = calibrating.fitted(found, hits(marks, found), 1.0, several=True, unknown=0)
    truth = scipy.special.expit(np.take_along_axis(logits, found.ids, 1))
    assert np.abs(calibration.scores(found.evidence) - truth)[:, :5].mean() < 0.015


def test_the_calibration_error_worked_out():
    assert calibration_error(np.array([0.95, 0.91, 0.25, 1.0]), np.array([1, 0, 1, 1])) == pytest.approx(
        (0.86 + 0.75) / 4
    )


def outcomes(scores, right, familiarity=KNOWN_WORDS):
    rows = np.arange(len(scores))
    found = Candidates(rows, np.zeros_like(rows), np.full(len(rows), -1.0), scores)
    return Outcomes(found, right, np.broadcast_to(familiarity, len(rows)), len(rows), back_off=False)


def test_a_rule_meets_its_target_with_the_stated_confidence():
    rng = np.random.default_rng(0)
    rules = [outcomes(scores, rng.random(5000) < scores).rule(0.9) for scores in rng.random((200, 5000))]
    precisions = np.array([(1 + rule.threshold) / 2 for rule in rules if rule])
    assert len(precisions) > 190 and np.mean(precisions < 0.9) <= 0.04 and precisions.mean() < 0.94


def test_too_few_or_too_poor_rows_give_no_rule():
    scores = np.linspace(0.5, 1, 72)
    assert outcomes(scores, scores > 0).rule(0.95).threshold == pytest.approx(0.5, rel=1e-4)
    assert outcomes(scores[1:], scores[1:] > 0).rule(0.95) is None
    assert outcomes(np.linspace(0.5, 1, 999), np.arange(999) % 5 > 0).rule(0.95) is None


def test_unknown_words_are_accepted_only_where_the_rows_show_that_they_may_be():
    scores, right = np.linspace(0.5, 1, 400), np.ones(400, bool)
    assert outcomes(scores, right, KNOWN_PIECES).rule(0.9).accepts_unknown_words
    assert (
        not outcomes(scores, right, np.where(np.arange(400) < 5, KNOWN_PIECES, KNOWN_WORDS))
        .rule(0.9)
        .accepts_unknown_words
    )
    assert outcomes(scores, right, KNOWN_NOTHING).rule(0.9) is None


TREE = Hierarchy.of(
    edge.split()
    for edge in [
        "cat feline",
        "lion feline",
        "feline animal",
        "dog animal",
        "animal life",
        "oak plant",
        "plant life",
    ]
)
CLASSES = ["cat", "lion", "dog", "oak"]


def decisions(rows, rule, **changes):
    answerer = Answerer(CLASSES, Calibration(**IDENTITY | changes, rule=rule), TREE)
    return [one.decision for one in answerer.predictions(ranked(np.log(rows)), k=1)]


def test_back_off_gives_the_deepest_ancestor_that_is_sure_enough():
    rows = [[0.9, 0.05, 0.04, 0.01], [0.5, 0.4, 0.05, 0.05], [0.3, 0.3, 0.3, 0.1], [0.3, 0.2, 0.1, 0.4]]
    # In the last row only the root is sure, and it says nothing.
    assert decisions(rows, DecisionRule(0.8, 0.9, back_off=True)) == ["cat", "feline", "animal", None]
    assert decisions(rows, DecisionRule(0.8, 0.9)) == ["cat", None, None, None]


def test_with_several_labels_a_decision_is_a_list():
    rows = [[0.45, 0.04, 0.45, 0.06], [0.2, 0.2, 0.01, 0.01], [0.01] * 4]
    own_odds = {"several_labels": True, "best": [2, 1, 0, 1, 0, 0], "others": [2, 1, 0, 1]}
    assert decisions(rows, DecisionRule(0.7, 0.9, back_off=True), **own_odds) == [
        ["cat", "dog"],
        ["feline"],
        None,
    ]


def test_each_threshold_has_at_most_one_answer_for_a_row_of_one_label():
    found = ranked(np.random.default_rng(0).normal(size=(200, 4)))
    answerer = Answerer(CLASSES, Calibration(**IDENTITY), TREE)
    candidates = answerer.candidates(found, answerer.scores(found), back_off=True)
    for threshold in np.linspace(0, 1, 21):
        assert np.bincount(candidates.at(threshold).rows, minlength=1).max() <= 1


def test_a_deep_hierarchy_does_not_hide_the_lower_thresholds():
    # Each of 500 rows has a class that scores 0.5 to 0.9 and is right, under five surer ancestors.
    scores = np.linspace(0.5, 0.9, 500)[:, None] + np.zeros(6)
    scores[:, 1:] = [0.95, 0.96, 0.97, 0.98, 0.99]
    low = np.column_stack([np.full(500, -1.0), scores[:, :-1]])
    rows, answers = np.repeat(np.arange(500), 6), np.tile([0, ~1, ~2, ~3, ~4, ~5], 500)
    candidates = Candidates(rows, answers, low.ravel(), scores.ravel())
    outcomes = Outcomes(candidates, np.ones(3000, bool), np.full(500, KNOWN_WORDS), 500, back_off=True)
    assert 0.4999 < outcomes.rule(0.95).threshold < 0.5
