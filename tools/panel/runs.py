"""One model on one split of a task."""

from __future__ import annotations

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler, normalize
from sklearn.svm import LinearSVC

import hypdist
from hypdist.cli.recipe import write_table
from hypdist.inference.evaluation import calibration_error
from hypdist.runs.folder import RunFolder
from tools import peers
from tools.panel.tasks import Split

# On rows of length 1, C = 1 underfits a logistic regression badly. The tolerance is looser than
# scikit-learn's, as thousands of classes would take hours.
_LINEAR = {
    "linear-svc": LinearSVC(dual=True, tol=0.1, random_state=0),
    "logistic": LogisticRegression(solver="liblinear", C=100, tol=0.1, random_state=0),
}
PEERS = ("centroid", "omikuji", "napkinxc", *_LINEAR)

_MOST_WORK = 5 * 10**8
"""A linear peer takes time in proportion to classes × non-zero features, and skips the sets of features that
are beyond this. LinearSVC always gets the richest set, and the slower logistic regression the smallest."""


def ours(split: Split, **options: Any) -> dict[str, float]:
    """P@1, the training's CPU time, the accuracy on small classes, the capped share, and calibration error.

    `noise` is the mean calibration error of scores that are exactly right, on so few rows.
    """
    train, test = split.train, split.test
    with tempfile.TemporaryDirectory() as scratch:
        if split.class_texts:
            texts = write_table(Path(scratch, "classes.tsv"), ("label", "text"), split.class_texts.items())
            options |= {
                "class_texts": texts,
            }
        examples: Any = list(zip(train.contents, train.labels, strict=True))
        config = hypdist.Config(
            train=examples, out=Path(scratch, "run"), checkpoint_every=10**6, **split.options, **options
        )
        started = time.process_time()
        classifier = hypdist.train(config)
        seconds = time.process_time() - started
        last = RunFolder(config.out).logged()[-1]
    best = classifier.predict(test.contents, top_k=1)
    hits = np.array([one.labels[0] in labels for one, labels in zip(best, test.labels, strict=True)])
    scores, found = np.array([one.scores[0] for one in best]), classifier.evaluate(*test)
    draws = np.random.default_rng(0).random((200, len(scores))) < scores
    jax.clear_caches()
    return {
        "p@1": float(hits.mean()),
        "seconds": seconds,
        "small": found.get("accuracy/1-9", np.nan),
        "calibration": found["calibration_error"],
        "noise": float(np.mean([calibration_error(scores, right) for right in draws])),
        "capped": last["capped"],
    }


def _feature_sets(train: Any, test: Any) -> list[tuple[Any, Any]]:
    """A peer is tried on each, and gets the best of its results."""
    if isinstance(train, list):
        makers = [
            peers.words(),
            peers.words().set_params(analyzer="char_wb", ngram_range=(2, 4), token_pattern=None),
        ]
    else:
        makers = [TfidfTransformer() if scipy.sparse.issparse(train) else StandardScaler()]
    sets = [(maker.fit_transform(train), maker.transform(test)) for maker in makers]
    if isinstance(train, list):
        sets.append(
            (scipy.sparse.hstack([sets[0][0], sets[1][0]]), scipy.sparse.hstack([sets[0][1], sets[1][1]]))
        )
    else:
        sets.insert(0, (train, test))
    return [
        tuple(scipy.sparse.csr_matrix(normalize(part), dtype=np.float32) for part in pair) for pair in sets
    ]


def _one_against_the_rest(model: Any, known: Any, marks: Any, unknown: Any) -> np.ndarray:
    """The best class of each `unknown` row. Unlike scikit-learn's own loop, it keeps no class's weights."""
    known, marks = known.astype(np.float64), marks.tocsc()
    targets = (marks[:, column].toarray().ravel() for column in range(marks.shape[1]))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return np.argmax([model.fit(known, target).decision_function(unknown) for target in targets], axis=0)


def peer(name: str, split: Split) -> dict[str, float]:
    """P@1 with each set of features that it is tried on. A class's text is one more training row."""
    (contents, labels), test = split.train, split.test
    if split.class_texts:
        contents, labels = [*contents, *split.class_texts.values()], [*labels, *zip(split.class_texts)]  # type: ignore[list-item]
    marks = (binarizer := MultiLabelBinarizer(sparse_output=True)).fit_transform(labels)

    def precision(known: Any, unknown: Any) -> float:
        if name == "centroid":
            guesses = (unknown @ normalize(marks.T @ known).T).toarray().argmax(axis=1)
        elif name == "logistic" and isinstance(contents, np.ndarray):  # Here a multinomial one is quick.
            model = LogisticRegression(C=100, max_iter=1000).fit(known.toarray(), marks.indices)
            guesses = model.predict(unknown.toarray())
        elif name in _LINEAR:
            guesses = _one_against_the_rest(_LINEAR[name], known, marks, unknown)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                peers.train(name, known, marks.tolil().rows.tolist(), marks.shape[1], Path(scratch))
                guesses = peers.best(name, unknown, Path(scratch))
        pairs = zip(binarizer.classes_[guesses], test.labels, strict=True)
        return float(np.mean([guess in labels for guess, labels in pairs]))

    sets = _feature_sets(contents, test.contents)
    always = sets[0 if name == "logistic" else -1]
    return {
        f"p@1 {index}": precision(*pair)
        for index, pair in enumerate(sets)
        if name not in _LINEAR or pair is always or pair[0].nnz * marks.shape[1] <= _MOST_WORK
    }
