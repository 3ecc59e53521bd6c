import numpy as np
import pytest

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.rows import Row, Sparse
from hypdist.encoders.bag.columns import Columns
from hypdist.encoders.bag.vocabulary import Vocabulary


def corpus(*contents):
    return Corpus.of([Row([], content) for content in contents], "rows")


def sparse(entries):
    return Sparse(np.array(list(entries), np.int32), np.array(list(entries.values()), np.float32))


def bag(featurizer, content):
    weights, ids = featurizer.encode(corpus(content))
    return {featurizer.terms[i]: weight for i, weight in zip(ids, weights.values, strict=True)}


def test_bags_weigh_rare_words_more_and_cut_no_text_short():
    long = " ".join(f"w{i}" for i in range(100))
    vocabulary = Vocabulary.fit(Cache(), corpus("Type 2 diabetes", "type 1", long), 1, 0, 1000)
    weights = bag(vocabulary, "2 TYPE unknown")
    assert weights.keys() == {"2", "type"} and weights["2"] > weights["type"]
    assert np.linalg.norm(list(weights.values())) == pytest.approx(1)
    assert len(bag(vocabulary, long)) == 100 and bag(vocabulary, "") == {}


def test_the_vocabulary_keeps_the_commonest_terms():
    assert Vocabulary.fit(Cache(), corpus("a b c", "a b d", "b e"), 2, 0, 3).terms == ["a", "a b", "b"]


def test_opening_words_count_twice():
    vocabulary = Vocabulary.fit(Cache(), corpus("a b c", "c a"), 1, 0, 99, opening_words=2)
    assert bag(vocabulary, "C, b a").keys() == {"a", "b", "c", "^b", "^c"}


def test_other_scripts():
    assert Vocabulary.fit(Cache(), corpus("हिन्दी भाषा", "Cafe\u0301"), 1, 0, 9).terms == [
        "café",
        "भाषा",
        "हिन्दी",
    ]
    vocabulary = Vocabulary.fit(Cache(), corpus("東京都に住む"), 1, 3, 99)
    assert bag(vocabulary, "明日東京都へ").keys() == {"東", "京", "都", "東 京", "京 都", "東 京 都"}


def test_sparse_features_do_not_depend_on_their_units_or_the_size_of_their_ids():
    columns = Columns.fit(corpus(sparse({5: 1000, 2_000_000_000: 0.01}), sparse({7: 1}), sparse({8: 1})), 9)
    assert bag(columns, sparse({5: 1000, 6: 1, 2_000_000_000: 0.01})) == pytest.approx(
        {5: 0.5**0.5, 2_000_000_000: 0.5**0.5}
    )


def test_in_small_data_a_feature_that_tells_the_label_weighs_more():
    rows = [Row([i % 4], sparse({i % 4: 1, 10 + i % 5: 1})) for i in range(100)]
    weights = bag(Columns.fit(Corpus.of(rows, "rows"), 99), sparse({0: 1, 10: 1}))
    expected = np.sqrt([(25 * np.log(4) - 25 * 0.75) / 30, 0.01 / 25])
    assert weights[0] / weights[10] == pytest.approx(expected[0] / expected[1], rel=1e-5)


@pytest.mark.parametrize("form", [np.float32, lambda row: sparse(dict(enumerate(row, 1)))])
def test_features_that_most_rows_have_are_standardised(form):
    rows = corpus(*map(form, [[1000, 0.1, 3, 1], [1200, 0.3, 3, -1]]))
    weights, _ = Columns.fit(rows, 9).encode(rows)
    np.testing.assert_allclose(3**0.5 * weights.values, [-1, -1, 0, 1, 1, 1, 0, -1], atol=1e-5)


def test_a_dense_feature_that_is_mostly_zero_gets_less_of_a_rows_length():
    rows = corpus(*np.float32([[1, 0], [2, 0], [3, 0], [4, 500]]))
    weights, _ = Columns.fit(rows, 9).encode(rows)
    np.testing.assert_allclose(weights.values.reshape(4, 2).var(axis=0), [4 / 5, 1 / 5], rtol=1e-5)


def test_input_of_another_kind_is_refused():
    columns = Columns.fit(corpus(np.ones(3, np.float32)), 9)
    for featurizer, content, message in [
        (columns, "a", "holds texts"),
        (columns, np.ones(2, np.float32), "has 2 features a row, and this model takes 3"),
        (Vocabulary.fit(Cache(), corpus("a"), 1, 0, 9), sparse({1: 1}), "this model takes texts"),
    ]:
        with pytest.raises(ValueError, match=message):
            featurizer.encode(corpus(content))


@pytest.mark.parametrize("form", [np.float32, lambda row: sparse(dict(enumerate(row)))])
@pytest.mark.parametrize("mark, count", [(1e20, 1), (-9999, 1), (1e3, 1), (9.97e36, 30)])
def test_an_outlier_does_not_flatten_its_feature(form, mark, count):
    x = np.random.default_rng(0).normal(size=(200, 2))
    assert Columns.fit(corpus(*map(form, x)), 9).clipped is None
    x[:count, 0] = mark
    rows = corpus(*map(form, x))
    found = Columns.fit(rows, 9).encode(rows)[0].values.reshape(200, 2)
    assert found[count:, 0].std() > 0.4 * found[:, 1].std() and np.abs(found).max() < 6


def test_a_feature_that_an_update_brings_is_clipped_too():
    x = np.random.default_rng(0).normal(size=200)
    old = Columns.fit(corpus(*[sparse({0: value}) for value in x]), 9, stays_sparse=True)
    rows = corpus(*[sparse({0: 1.0, 1: value}) for value in [-9999, *x]])
    both = old.extended(Columns.fit(rows, 9, stays_sparse=True))
    first, outlier = both.encode(rows)[0].values[:2]
    assert -10 < outlier / first < -1


def test_the_symbol_of_character_ngrams_weighs_as_any_word():
    weights = bag(Vocabulary.fit(Cache(), corpus("# a"), 2, 2, 99), "# a")
    assert weights["#"] == weights["# a"] == weights["a"] == 2 * weights["#<a"]
