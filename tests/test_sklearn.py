import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from hypdist.sklearn import Classifier

TEXTS = pd.Series([f"key{i % 3} noise{i % 4}" for i in range(24)])
LABELS = np.array(["007", "7", "NA"] * 8)


def test_its_parameters_are_the_options():
    model = clone(Classifier(dim=8).set_params(head="fgg"))
    assert repr(model) == "Classifier(dim=8, head='fgg')"
    with pytest.raises(TypeError, match="dimension"):
        Classifier(dimension=8)


@pytest.mark.slow
def test_cross_validation_and_a_search_on_texts():
    model = Classifier(dim=8, steps=15, mesh="1x1", max_features=20, char_ngrams=0, ngrams=1)
    scores = cross_val_predict(model, TEXTS, LABELS, cv=2, method="predict_proba")
    assert scores.argmax(axis=1).tolist() == [0, 1, 2] * 8 and scores.sum(axis=1) == pytest.approx(1)
    search = GridSearchCV(model, {"feature_dropout": [0.1]}, cv=2).fit(TEXTS, LABELS)
    assert search.best_score_ == 1 and pickle.loads(pickle.dumps(search)).predict(["key1"]).tolist() == ["7"]


@pytest.mark.slow
@pytest.mark.sweep
@parametrize_with_checks([Classifier(dim=8, steps=19, batch_size=64, mesh="1x1")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
