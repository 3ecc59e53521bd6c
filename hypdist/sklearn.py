"""A scikit-learn estimator, so that its cross-validation and tuners work. It needs the extra `sklearn`."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse

from hypdist.config.settings import Config, Settings
from hypdist.errors import UsageError, require_extra
from hypdist.inference.answers import Prediction
from hypdist.inference.classifier import load
from hypdist.trainer import train

require_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, type_of_target  # noqa: E402
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["Classifier"]

_NOT_OPTIONS = {"out", "presets", "patience", "profile", "exclude_own_class", "init_from", "forget"}
"""They concern files, which an estimator has none of."""
_OPTIONS = [field for field in dataclasses.fields(Settings) if field.name not in _NOT_OPTIONS]
_Options: Any = dataclasses.make_dataclass(
    "_Options", [(field.name, Any, field.default) for field in _OPTIONS], kw_only=True, eq=False, repr=False
)
"""Its constructor names each option, as scikit-learn requires."""


class Classifier(ClassifierMixin, BaseEstimator, _Options):
    """Trains on texts or a matrix, with one label a row or a matrix of 0 and 1.

    Args:
        **options: those of `hypdist.Config` that name no file, such as `dim` and `epochs`.

    Attributes:
        classes_: the labels, sorted; for a label matrix, the numbers of its columns.
        classifier_: what `hypdist.train` gave. Its labels are positions in `classes_`.

    Example:
        >>> from hypdist.sklearn import Classifier
        >>> model = Classifier(dim=4, steps=20, mesh="1x1").fit(["it purrs", "it barks"], ["cat", "dog"])
        >>> model.predict(["barks"]).tolist()
        ['dog']
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Trains from scratch, in a temporary folder."""
        if y is None:
            raise UsageError("this estimator requires y to be passed, but the target y is None")
        examples = self._checked(X, reset=True)
        check_classification_targets(y)
        self.is_multilabel_ = type_of_target(y) == "multilabel-indicator"
        if self.is_multilabel_:
            marks = scipy.sparse.csr_array(y) != 0
            self.classes_, labels = np.arange(marks.shape[1]), marks.tolil().rows.tolist()
        else:
            self.classes_, labels = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        check_consistent_length(examples, labels)
        rows = [examples[[at]] for at in range(len(labels))] if scipy.sparse.issparse(examples) else examples
        options = {field.name: getattr(self, field.name) for field in _OPTIONS}
        with tempfile.TemporaryDirectory() as folder:
            pairs: Any = list(zip(rows, labels, strict=True))
            self.classifier_ = train(Config(train=pairs, out=Path(folder), exact_labels=True, **options))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's best label; or, after a label matrix, 1 for each label that scores at least 0.5."""
        check_is_fitted(self)
        if self.is_multilabel_:
            return (self.predict_proba(X) >= 0.5).astype(int)
        return self.classes_[[int(found.labels[0]) for found in self._predictions(X, 1)]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The scores of all classes, (rows, classes). With one label a row, they are scaled to sum to 1."""
        check_is_fitted(self)
        predictions = self._predictions(X, len(self.classes_))
        scores = np.zeros((len(predictions), len(self.classes_)))
        for row, (labels, found) in zip(scores, predictions, strict=True):
            row[np.array(labels)] = found
            row[int(labels[0])] = np.nextafter(found[0], 2)  # So that argmax breaks a tie as `predict` does.
        return scores.clip(0, 1) if self.is_multilabel_ else scores / scores.sum(axis=1, keepdims=True)

    def _predictions(self, X: Any, k: int) -> list[Prediction]:
        return self.classifier_.predict(self._checked(X, reset=False), k)

    def _checked(self, X: Any, reset: bool) -> Any:
        """A list of texts, or a matrix."""
        if isinstance(X, str):
            raise UsageError("expected a list of texts; put this one in a list")
        if not scipy.sparse.issparse(X):
            cells = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
            if (
                cells.size
                and cells.shape[1:] in ((), (1,))
                and all(isinstance(one, str) for one in cells.flat)
            ):
                return cells.ravel().tolist()
        return validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float32)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.string = tags.classifier_tags.multi_label = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """For joblib and `copy`: a trained model travels as the files of its export."""
        state = dict(super().__getstate__())
        if "classifier_" in state:
            with tempfile.TemporaryDirectory() as folder:
                self.classifier_.export(folder)
                state["classifier_"] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "classifier_" in state:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in state["classifier_"].items():
                    (Path(folder) / name).write_bytes(content)
                self.classifier_ = load(folder, mesh=self.mesh)
