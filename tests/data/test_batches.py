import numpy as np

from hypdist.data.batches import Dataset, batches
from hypdist.data.features import Vocabulary

DATA = Dataset({"row": np.arange(10)}, np.arange(10))


def labels(steps, seed=0, padded=4):
    return np.array([batch.labels for batch in batches(DATA, 4, padded, steps, seed)])


def test_each_epoch_has_each_example_once_in_a_new_order():
    first, second = labels(range(6)).reshape(2, 12)
    assert sorted(first) == sorted(second) == [-1, -1, *range(10)]
    assert list(first) != list(second)
    assert list(first) != list(labels(range(3), seed=1).ravel())


def test_a_batch_depends_on_its_step_alone():
    np.testing.assert_array_equal(labels(range(4, 8)), labels(range(8))[4:])
    np.testing.assert_array_equal(
        labels(range(8), padded=6), np.pad(labels(range(8)), [(0, 0), (0, 2)], constant_values=-1)
    )


def test_features_stay_with_their_labels():
    for batch in batches(DATA, 4, 6, range(4), 0):
        np.testing.assert_array_equal(
            batch.features["row"][batch.labels >= 0], batch.labels[batch.labels >= 0]
        )


def test_bags_weigh_rare_words_more_and_cut_no_text_short():
    long = " ".join(f"w{i}" for i in range(100))
    vocabulary = Vocabulary.fit(["Type 2 diabetes", "type 1", long], ngrams=1, max_features=1000)
    bag = vocabulary(["2 TYPE unknown", "", long])[np.arange(3)]
    weights = {vocabulary.terms[i]: w for i, w in zip(bag.ids[0], bag.weights[0], strict=True) if w}
    assert weights.keys() == {"2", "type"} and weights["2"] > weights["type"]
    np.testing.assert_allclose(np.linalg.norm(bag.weights, axis=1), [1, 0, 1], rtol=1e-6)
    assert np.count_nonzero(bag.weights[2]) == 100


def test_the_vocabulary_keeps_the_commonest_terms():
    assert Vocabulary.fit(["a b c", "a b d", "b e"], ngrams=2, max_features=3).terms == ["a", "a b", "b"]
