"""One model on one task."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler, normalize

import hypdist
from hypdist.inference.evaluation import calibration_error
from hypdist.runs.folder import RunFolder
from tools import peers
from tools.panel.tasks import Examples

PEERS = ("centroid", "omikuji", "napkinxc")


def ours(train: Examples, test: Examples, **options: Any) -> dict[str, float]:
    """P@1, the accuracy on small classes, the capped share, and the best score's calibration error.

    `noise` is the mean calibration error of scores that are exactly right, on so few rows.
    """
    with tempfile.TemporaryDirectory() as scratch:
        examples: Any = list(zip(train.contents, train.labels, strict=True))
        config = hypdist.Config(train=examples, out=Path(scratch), checkpoint_every=10**6, **options)
        classifier = hypdist.train(config)
        last = RunFolder(scratch).logged()[-1]
    best = classifier.predict(test.contents, top_k=1)
    hits = np.array([one.labels[0] in labels for one, labels in zip(best, test.labels, strict=True)])
    scores, found = np.array([one.scores[0] for one in best]), classifier.evaluate(*test)
    draws = np.random.default_rng(0).random((200, len(scores))) < scores
    jax.clear_caches()
    return {
        "p@1": float(hits.mean()),
        "small": found.get("accuracy/1-9", np.nan),
        "calibration": found["calibration_error"],
        "noise": float(np.mean([calibration_error(scores, right) for right in draws])),
        "capped": last["capped"],
    }


def _feature_sets(train: Any, test: Any) -> list[tuple[Any, Any]]:
    """A peer is tried on each, and gets the best of its results."""
    if isinstance(train, list):
        makers = [peers.words(), peers.words().set_params(analyzer="char_wb", ngram_range=(2, 4))]
    else:
        makers = [TfidfTransformer() if scipy.sparse.issparse(train) else StandardScaler()]
    sets = [(maker.fit_transform(train), maker.transform(test)) for maker in makers]
    if isinstance(train, list):
        sets.append(
            (scipy.sparse.hstack([sets[0][0], sets[1][0]]), scipy.sparse.hstack([sets[0][1], sets[1][1]]))
        )
    else:
        sets.append((train, test))
    return [
        tuple(scipy.sparse.csr_matrix(normalize(part), dtype=np.float32) for part in pair) for pair in sets
    ]


def peer(name: str, train: Examples, test: Examples) -> dict[str, float]:
    marks = (binarizer := MultiLabelBinarizer(sparse_output=True)).fit_transform(train.labels)

    def precision(known: Any, unknown: Any) -> float:
        if name == "centroid":
            guesses = (unknown @ normalize(marks.T @ known).T).toarray().argmax(axis=1)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                peers.train(name, known, marks.tolil().rows.tolist(), marks.shape[1], Path(scratch))
                guesses = peers.best(name, unknown, Path(scratch))
        pairs = zip(binarizer.classes_[guesses], test.labels, strict=True)
        return float(np.mean([guess in labels for guess, labels in pairs]))

    return {"p@1": max(precision(*pair) for pair in _feature_sets(train.contents, test.contents))}
