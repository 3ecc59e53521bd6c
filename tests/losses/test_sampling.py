import jax
import numpy as np
import pytest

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
