import numpy as np
import pytest
import scipy.sparse

import hypdist
from hypdist.encoders.bag.first_weights import principal_axes
from tests.small_run import LABELS, config


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_the_axes_span_the_centroids_and_nothing_else(kind):
    rng = np.random.default_rng(0)
    centroids = np.float32(rng.normal(size=(3, 20)) * [[1], [100], [0.01]])
    axes = principal_axes(kind(centroids), np.float32(rng.normal(size=(20, 8))))
    np.testing.assert_allclose(axes @ axes.T, np.linalg.pinv(centroids) @ centroids, atol=2e-3)


def test_a_run_knows_its_classes_before_it_has_learned(tmp_path):
    classifier = hypdist.train(config(tmp_path, dim=16, steps=1, learning_rate=1e-9))
    assert classifier.evaluate([f"key{i}" for i in range(10)], LABELS)["p@1"] == 1


@pytest.mark.slow
def test_classes_that_differ_only_in_magnitude_are_told_apart(tmp_path):
    x, y = np.linspace(0, 5, 500, endpoint=False)[:, None], np.arange(500) // 100
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    classifier = hypdist.train(hypdist.Config(train=tmp_path / "rows.npz", out=tmp_path / "run", mesh="1x1"))
    assert classifier.evaluate(np.arange(5)[:, None] + 0.5, range(5))["p@1"] == 1
