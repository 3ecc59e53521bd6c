import dataclasses

import numpy as np
import pytest

from hypdist.data.batches import Dataset, batches
from hypdist.data.features import Arrays
from hypdist.data.ragged import Ragged
from hypdist.encoders.bag.batches import Bags
from hypdist.sharding.processes import BatchShare

ROWS = np.arange(10)
DATA = Dataset(Arrays({"row": ROWS}), Ragged.of(ROWS[:, None], np.int32), range(10), ROWS)


def labels(steps, seed=0, devices=4):
    return np.array([batch.labels[:, 0] for batch in batches(DATA, 4, everything(devices), steps, seed)])


def everything(devices):
    return BatchShare(tuple(range(devices)), devices)


def test_each_epoch_has_each_example_once_in_a_new_order():
    first, second = labels(range(6)).reshape(2, 12)
    assert sorted(first) == sorted(second) == [-1, -1, *range(10)]
    assert list(first) != list(second)
    assert list(first) != list(labels(range(3), seed=1).ravel())


def test_a_batch_depends_on_its_step_alone():
    np.testing.assert_array_equal(labels(range(4, 8)), labels(range(8))[4:])
    np.testing.assert_array_equal(
        labels(range(8), devices=6), np.pad(labels(range(8)), [(0, 0), (0, 2)], constant_values=-1)
    )


def test_features_stay_with_their_labels():
    for features, ids, *_ in batches(DATA, 4, everything(6), range(4), 0):
        np.testing.assert_array_equal(features["row"][ids[:, 0] >= 0], ids[ids >= 0])


@pytest.mark.parametrize("processes", [2, 4])
def test_the_shares_of_any_number_of_processes_make_up_the_same_batches(processes):
    weights = Ragged.of([[row + 1.0] * (30 * row) for row in ROWS], np.float32)
    data = dataclasses.replace(DATA, features=Bags(weights, weights.values.astype(np.int32)))
    shares = [BatchShare(tuple(parts), 4) for parts in np.arange(4).reshape(processes, -1)]
    streams = [batches(data, 4, share, range(2, 7), 0) for share in (everything(4), *shares)]
    for whole, *parts in zip(*streams, strict=True):
        assert len(parts[0].features.ids) * processes == len(whole.features.ids)
        for index, array in enumerate(whole.features):
            np.testing.assert_array_equal(np.concatenate([part.features[index] for part in parts]), array)
        np.testing.assert_array_equal(np.concatenate([part.labels for part in parts]), whole.labels)
        ids, _, lengths = whole.features
        np.testing.assert_array_equal(ids[ids >= 0], np.repeat(lengths // 30 + 1, lengths))
