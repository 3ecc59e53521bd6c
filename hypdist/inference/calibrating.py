"""Fitting a `Calibration` on labelled rows that the weights have not seen.

First comes the sharpness, the inverse of the softmax's temperature. Then a logistic regression gives the
chance that a row's best class is right. With several labels a row, a second one does so for the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special

from hypdist.data.batches import Dataset
from hypdist.errors import UsageError
from hypdist.inference.answers import LEAST_RANKED, MOST_LABELS, Ranked
from hypdist.inference.metrics import hits_of
from hypdist.inference.ranker import Ranker
from hypdist.model.scores import Calibration, Evidence, best_features, other_features, sigmoid

_PRIOR = 4.0
"""1 / variance of the normal prior on each weight of a standardised feature; see `_logistic`."""
_SHARPNESS_PRIOR = 4.0
"""1 / variance of the normal prior on the logarithm of the sharpness, whose mean is 0."""


def depth(several_labels: bool) -> int:
    """How many classes a fit ranks."""
    return MOST_LABELS if several_labels else LEAST_RANKED


def fit(ranker: Ranker, datasets: Sequence[Dataset], prepared: bool = True) -> Calibration:
    """Ranks the labelled rows, and fits a calibration with no rule. `prepared` is as for `Ranker.rank`."""
    datasets = [labelled for dataset in datasets if len(labelled := dataset.labelled())]
    if not datasets:
        raise UsageError("no row to calibrate on has a label")
    several = ranker.record.classes.several_a_row

    def rank(sharpness: float) -> tuple[Ranked, np.ndarray]:
        parts, hits = [], []
        for dataset in datasets:
            for rows, ranked in ranker.rank(dataset, depth(several), sharpness, prepared):
                parts.append(ranked)
                hits.append(hits_of(dataset, rows, ranked.ids))
        return Ranked.joined(parts), np.concatenate(hits)

    # `_sharpness` fits a softmax, which assumes one right label a row.
    sharpness = 1.0 if several else _sharpness(*rank(1.0))
    unknown = sum(map(_unknown_labels, datasets))
    return fitted(*rank(sharpness), sharpness, several, unknown, ranker.record.step)


def _unknown_labels(dataset: Dataset) -> int:
    _, entries = dataset.labels.entries(dataset.rows(np.arange(len(dataset))))
    return int(np.sum(dataset.class_ids[dataset.labels.values[entries]] < 0))


def fitted(
    ranked: Ranked, hits: np.ndarray, sharpness: float, several: bool, unknown: int, step: int | None = None
) -> Calibration:
    """The calibration for rows that were ranked at this sharpness.

    `hits` says which of the ranked classes are among their row's labels, `several` whether a row may have
    several labels, and `unknown` how many of the rows' labels are not classes of the model.
    """
    is_usable = (ranked.ids[:, 0] >= 0) & np.isfinite(ranked.logsumexp[:, 0])
    evidence = Evidence(*(column[is_usable] for column in ranked.evidence))
    hits, is_other = hits[is_usable], ranked.ids[is_usable] >= 0
    is_other[:, 0] = False
    # The first two features add up to the softmax's own log-odds, so this prior leaves its score as it is.
    best = _logistic(np.hstack(best_features(evidence)), hits[:, 0], prior=[1, 1, 0, 0, 0], nonnegative=2)
    if several:
        columns = np.broadcast_arrays(*other_features(evidence))
        features = np.stack(columns, axis=-1)[is_other]
        others = _logistic(features, hits[is_other], prior=[1, 0, 0], nonnegative=1)
    else:
        # Where the best class is wrong, the right label is either another class or one that the model lacks.
        # The other classes get only the first case's share of the remaining probability.
        mistakes = int(np.sum(~hits[:, 0]))
        others = [max(0.0, 1 - unknown / max(1, mistakes))]
    return Calibration(sharpness, best, others, several, len(hits), step)


def _sharpness(ranked: Ranked, hits: np.ndarray) -> float:
    """The most probable sharpness, given the rows whose label is among their ranked classes.

    The likelihood is that of a softmax over the ranked classes only.
    """
    is_usable = hits.any(axis=1) & np.isfinite(ranked.log_p[:, 0])
    log_p = np.where(ranked.ids >= 0, ranked.log_p, -1e4)[is_usable].astype(np.float64)
    own = log_p[np.arange(len(log_p)), hits[is_usable].argmax(axis=1)]

    def cost(logarithm: float) -> float:
        sharpness = np.exp(logarithm)
        losses = scipy.special.logsumexp(sharpness * log_p, axis=1) - sharpness * own
        return float(losses.sum() + _SHARPNESS_PRIOR * logarithm**2 / 2)

    best = scipy.optimize.minimize_scalar(cost, bounds=(-3, 3)).x if len(own) else 0
    return float(f"{np.exp(best):.2g}")  # More digits would only vary with the mesh.


def _logistic(features: np.ndarray, hits: np.ndarray, prior: list[float], nonnegative: int) -> list[float]:
    """The intercept and the weights of a logistic regression. The first `nonnegative` weights are ≥ 0.

    A normal prior pulls the weights towards `prior`, and the intercept, more weakly, towards 0.
    """
    if not len(hits):
        return [0.0, *prior]
    means, spreads = features.mean(axis=0), np.maximum(features.std(axis=0), 0.1)
    x = np.column_stack([np.ones(len(hits)), (features - means) / spreads])
    centre = np.append(means @ prior, prior * spreads)  # The prior's mean, for standardised features.
    precisions = np.append(0.1, np.full(len(prior), _PRIOR))

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offsets = x @ weights, weights - centre
        value = np.sum(np.logaddexp(0, logits) - hits * logits) + precisions @ offsets**2 / 2
        return value, x.T @ (sigmoid(logits) - hits) + precisions * offsets

    bounds = [(0 if 0 < at <= nonnegative else None, None) for at in range(len(centre))]
    found = scipy.optimize.minimize(cost, centre, jac=True, bounds=bounds, options={"ftol": 1e-14}).x
    weights = found[1:] / spreads
    return [float(found[0] - means @ weights), *weights.tolist()]
