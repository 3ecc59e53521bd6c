import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hypdist
from tests.cases import Case, assert_close, each, linear_head_with_logits, on_mesh, swept


def draw(seed, labels, classes, negatives):
    sample = jax.device_get(hypdist.sample_classes(jax.random.key(seed), labels, classes, negatives))
    real = sample.ids < classes
    return dict(zip(sample.ids[real].tolist(), np.exp(sample.log_weights[real]), strict=True))


@pytest.mark.parametrize("name", swept(each("fgg")))
def test_as_many_negatives_as_classes_is_the_full_loss(name):
    with on_mesh((2, 3)):
        case = Case(name)
        sample = hypdist.sample_classes(jax.random.key(0), case.labels, case.classes, case.classes)
        assert_close(case.streamed(sample=sample), case.dense(), 1e-4)


def test_a_batch_whose_labels_share_a_shard_keeps_them_all():
    labels, logits = np.array([*range(20, 30), 20, -1]), np.sin(np.arange(40))
    with on_mesh((1, 4)):
        sample = hypdist.sample_classes(jax.random.key(0), labels, 40, 8)
        losses = hypdist.cross_entropy(
            linear_head_with_logits(logits), np.zeros((12, 1)), labels, sample=sample
        )
        weights = draw(0, labels, 40, 8)
    assert weights == draw(0, labels[:-1], 40, 8)  # With no mesh, and no padding.
    assert weights.keys() != draw(1, labels, 40, 8).keys()
    assert [weights[label] for label in range(20, 30)] == [1] * 10 and len(weights) == 16
    total = np.log(sum(weight * np.exp(logits[k]) for k, weight in weights.items()))
    np.testing.assert_allclose(losses, np.where(labels >= 0, total - logits[labels], 0), rtol=1e-5)


def test_each_class_counts_once_on_average():
    counts = np.zeros(23)
    for seed in range(2000):
        for k, weight in draw(seed, [4, 4, 22], 23, 5).items():
            counts[k] += weight / 2000
    np.testing.assert_allclose(counts, 1, atol=0.15)


def test_the_ranges_reach_the_end_of_a_huge_table():
    weights = draw(0, [0], 2_000_000_003, 1000)
    assert len(weights) == 1001 and max(weights) > 1_998_000_000


def test_a_sample_for_other_labels_and_smoothing_are_refused():
    head, x = linear_head_with_logits(np.zeros(50)), np.zeros((2, 1))
    sample = hypdist.sample_classes(jax.random.key(0), [3], 50, 1)
    absent = min(set(range(50)) - set(sample.ids.tolist()))
    assert np.isnan(hypdist.cross_entropy(head, x, [3, absent], sample=sample)).tolist() == [False, True]
    with pytest.raises(ValueError, match="label smoothing needs every class"):
        hypdist.cross_entropy(head, x, [3, 3], sample=sample, label_smoothing=0.1)


def zipf(classes):
    """Counts that follow Zipf's law, in no order."""
    return np.random.default_rng(0).permutation(10**6 // np.arange(1, classes + 1))


def weights_in_many_samples(count, labels, classes, negatives, frequencies):
    """Each class's weight in each of `count` samples, (count, classes)."""
    keys = jax.random.split(jax.random.key(0), count)
    draw = jax.vmap(
        lambda key: hypdist.sample_classes(key, labels, classes, negatives, frequencies=frequencies)
    )
    samples = jax.device_get(draw(keys))
    weights = np.zeros((count, classes + 1))
    weights[np.arange(count)[:, None], np.minimum(samples.ids, classes)] = np.exp(samples.log_weights)
    return weights[:, :classes]


def test_the_sampled_sum_is_unbiased_on_zipf_frequencies():
    """The mean of 4,000 estimates must be within 4 standard errors of the sum, and those within 1% of it."""
    counts = zipf(1000)
    terms = counts * np.exp(np.random.default_rng(1).normal(size=1000))  # Logits that follow popularity.
    labels = np.array([counts.argmax(), 5, 5, -1])
    estimates = weights_in_many_samples(4000, labels, 1000, 50, counts) @ terms / terms.sum()
    tolerance = 4 * estimates.std() / 4000**0.5
    assert abs(estimates.mean() - 1) < tolerance < 0.01
    uniform = weights_in_many_samples(4000, labels, 1000, 50, None) @ terms / terms.sum()
    assert estimates.std() < uniform.std() / 4


def test_classes_are_drawn_in_proportion_to_their_frequencies():
    counts = np.array([4, 900, 0, 8, 1, 60, 2, 19, 4])
    # Classes 1 and 5 are due a draw or more. The other two draws are shared by the rest, and 0 counts as 1.
    expected = np.array([4, 19.5, 1, 8, 1, 19.5, 2, 19, 4]) / 19.5
    weights = weights_in_many_samples(20_000, np.array([-1]), 9, 4, counts)
    draws = weights * expected
    np.testing.assert_allclose(draws, draws.round(), atol=1e-5)  # The correction is exact.
    assert (draws.round().sum(axis=1) == 4).all() and (weights[:, [1, 5]] == 1).all()
    np.testing.assert_allclose(draws.mean(axis=0), expected, atol=0.015)


@given(
    st.lists(st.sampled_from([0, 1e-300, 1e-9, 1, 1, 2, 7, 1e12, 1e300]), min_size=1, max_size=12).filter(
        any
    ),
    st.integers(1, 14),
)
def test_any_frequencies_give_every_class_a_chance_and_use_every_draw(counts, negatives):
    prepared = hypdist.Frequencies(counts, negatives)
    negatives = min(negatives, len(counts))
    holds_tickets = np.diff(prepared.first_tickets.astype(np.int64)) > 0
    assert sorted([*prepared.certain, *np.flatnonzero(holds_tickets)]) == list(range(len(counts)))
    for bits in (0, 2**31, 2**32 - 1):
        ids, weights = prepared.draw(np.full(negatives, bits, np.uint32))
        assert len(ids) == negatives and ids.max() < len(counts) and (weights >= 1).all()
        assert negatives < len(counts) or (len(set(ids)) == negatives and (weights == 1).all())


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
def test_popular_draws_are_the_same_on_a_mesh_and_when_prepared(kind):
    counts, labels, key = zipf(101), np.array([[3, 100], [3, -1]]), jax.random.key(5)
    expected = jax.device_get(hypdist.sample_classes(key, labels, 101, 9, frequencies=counts))
    with on_mesh((2, 3), kind=kind):
        found = jax.jit(lambda y, table: hypdist.sample_classes(key, y, 101, 9, frequencies=table))(
            jax.device_put(labels, P("data")), hypdist.Frequencies(counts, 9)
        )
    np.testing.assert_array_equal(found.ids, expected.ids)
    np.testing.assert_allclose(found.log_weights, expected.log_weights, rtol=1e-6)


@pytest.mark.parametrize(
    "frequencies, message",
    [
        ([1, 2], "2 frequencies for 3 classes"),
        ([[1, 2, 3]], r"not the shape \(1, 3\)"),
        ([1, -2, 3], "class 1 has -2"),
        ([1, 2, np.nan], "class 2 has nan"),
        ([0, 0, 0], "all 0"),
        (hypdist.Frequencies([1, 2, 3], 1), "prepared for 1 negatives, not 2"),
    ],
)
def test_bad_frequencies_are_refused(frequencies, message):
    with pytest.raises(ValueError, match=message):
        hypdist.sample_classes(jax.random.key(0), [0], 3, 2, frequencies=frequencies)


def test_traced_frequencies_are_refused():
    with pytest.raises(ValueError, match=r"hypdist.Frequencies of them outside jit"):
        jax.jit(lambda f: hypdist.sample_classes(jax.random.key(0), [0], 3, 2, frequencies=f))(np.ones(3))


@pytest.mark.parametrize("mesh", [None, pytest.param((2, 3), marks=pytest.mark.slow)])
def test_an_own_sample_may_be_unsorted_with_repeats_and_padding(mesh):
    logits, labels = np.sin(np.arange(50)), np.array([41, 7])
    ids, weights = np.array([[30, 7, -1], [2, 30, 49]]), np.array([[2, 3, np.inf], [5, 0.5, 0]])
    with on_mesh(mesh), np.errstate(divide="ignore"):
        sample = hypdist.Sample(jax.device_put(ids, mesh and P("data")), np.log(weights), labels=labels)
        losses = hypdist.cross_entropy(
            linear_head_with_logits(logits), np.zeros((2, 1)), labels, sample=sample
        )
    total = np.exp(logits[[30, 2, 41, 7]]) @ [2.5, 5, 1, 1]
    np.testing.assert_allclose(losses, np.log(total) - logits[labels], rtol=1e-5)


def test_in_batch_negatives_get_the_usual_correction():
    logits, labels, log_q = np.sin(np.arange(50)), np.array([41, 7, 12]), np.log([0.1, 0.5, 0.02])
    sample = jax.jit(hypdist.Sample)(labels, -log_q)
    losses = hypdist.cross_entropy(linear_head_with_logits(logits), np.zeros((3, 1)), labels, sample=sample)
    np.testing.assert_allclose(losses, -scipy.special.log_softmax(logits[labels] - log_q), rtol=1e-5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([1.0, 2.0],), "integer class ids"),
        (([],), "at least one"),
        (([1, 2], [0.0]), r"shaped like the ids, \(2,\)"),
        (([1, 2], [0, np.inf]), "class 2 has the log-weight inf"),
        (([1, 5],), "the id 5, and the head only 5 classes"),
    ],
)
def test_a_bad_sample_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hypdist.cross_entropy(np.eye(5), np.ones((1, 5)), [1], sample=hypdist.Sample(*arguments))
