import itertools

import numpy as np
import pytest
import scipy.sparse

import hypdist
from hypdist.inference import open_set
from hypdist.manifolds import Hyperboloid
from tests.small_run import config


@pytest.mark.parametrize("c", [0, 0.7])
def test_retrieval_and_verification_are_those_of_all_pairs(c, monkeypatch, x64):
    monkeypatch.setattr(open_set, "_BLOCK", 200)
    rng = np.random.default_rng(0)
    labels = rng.integers(25, size=60)
    vectors = rng.normal(size=(25, 3))[labels] + 0.4 * rng.normal(size=(60, 3))
    apart = np.linalg.norm(vectors[:, None] - vectors, axis=2)
    if c:
        points = (space := Hyperboloid("float64")).expmap_0(np.pad(vectors, [(0, 0), (1, 0)]), c)
        apart = np.array(space.dist(points[:, None], points, c))
    np.fill_diagonal(apart, np.inf)
    queries = [row for row in range(60) if np.sum(labels == labels[row]) > 1]
    expected = {
        f"recall@{k}": np.mean([labels[row] in labels[apart[row].argsort()[:k]] for row in queries])
        for k in (1, 3, 5)
    }
    mates, strangers = (
        np.sort(
            [apart[a, b] for a, b in itertools.combinations(range(60), 2) if (labels[a] == labels[b]) == same]
        )
        for same in (True, False)
    )
    expected |= {
        f"tar@{rate}": np.mean(mates < strangers[int(rate * len(strangers))]) for rate in (0.1, 0.01)
    }
    marks = scipy.sparse.csr_array(labels[:, None] == np.arange(25))
    found = open_set.Gallery(vectors, marks, c).scores([0.1, 0.01, 1e-6])
    assert found == pytest.approx(expected | {"queries": len(queries)}) and 0 < found["tar@0.01"] < 1


def test_an_encoder_that_has_collapsed_scores_nothing():
    marks = scipy.sparse.csr_array(np.arange(20)[:, None] % 10 == np.arange(10))
    found = open_set.Gallery(np.ones((20, 2)), marks, 0).scores([0.1])
    assert found["recall@5"] == found["tar@0.1"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("head", ["poincare-busemann", "hyperboloid-busemann", "fgg", "cosine"])
def test_embeddings_are_the_points_that_the_head_scores(tmp_path, head):
    curved = {} if head == "cosine" else {"curvature": 0.5}
    classifier, texts = (
        hypdist.train(config(tmp_path, head=head, **curved)),
        ["key1", "key2 noise1", "key1 noise3"],
    )
    points, vectors = classifier.embed(texts), classifier.embed(texts, tangent=True)
    module, lengths = classifier.model.head, np.linalg.norm(vectors, axis=1)
    if head == "cosine":
        np.testing.assert_allclose([lengths, np.linalg.norm(points, axis=1)], 1, rtol=1e-5)
    else:
        space = getattr(module, "manifold", Hyperboloid())
        np.testing.assert_allclose(
            space.dist(points, space.origin_like(points, 0.5), 0.5), lengths, rtol=1e-3
        )
    best = np.argmax(module(hypdist.lift(module, vectors, c=0.5), 0.5), axis=1)
    assert [classifier.labels[i] for i in best] == [one.labels[0] for one in classifier.predict(texts)]
    found = classifier.evaluate([*texts, "key5"], ["new", "other", "new", []], open_set=True, far=[0.5])
    assert (found["recall@1"], found["unlabelled"], found["trained_classes"]) == (1, 1, 0)
    with pytest.raises(ValueError, match="threshold has no effect"):
        classifier.evaluate(texts, ["new", "other", "new"], open_set=True, threshold=0.5)
