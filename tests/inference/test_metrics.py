import numpy as np
import pytest

from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.ragged import Ragged
from hypdist.inference.metrics import Metrics


def measured(classes, names, truths, ranked, hierarchy=None):
    dataset, metrics = (
        Dataset(None, Ragged.of(truths, np.int32), names, classes.ids(names)),
        Metrics(classes, hierarchy),
    )
    for rows in np.array_split(np.arange(len(truths)), 2):
        metrics.add(dataset, rows, np.array(ranked)[rows])
    return metrics.result()


@pytest.mark.slow
def test_the_metrics_equal_napkinxcs():
    peer = pytest.importorskip("napkinxc.metrics")
    rng = np.random.default_rng(0)
    training = [list(set(rng.geometric(0.3, 3).clip(1, 18) - 1)) for _ in range(300)] + [[*range(18)]]
    truths = [rng.choice(20, rng.integers(1, 8), replace=False).tolist() for _ in range(50)]
    ranked = [rng.permutation(18)[:5].tolist() for _ in truths]
    found = measured(Classes.fit(range(20), Ragged.of(training, np.int32)), range(20), truths, ranked)
    weights = peer.Jain_et_al_inverse_propensity(
        np.array([np.isin(range(20), row) for row in training], float)
    )
    expected = {
        "p": peer.precision_at_k(truths, ranked, 5),
        "r": peer.recall_at_k(truths, ranked, 5),
        "ndcg": peer.ndcg_at_k(truths, ranked, 5),
        "psp": peer.psprecision_at_k(truths, ranked, weights, 5),
    }
    for name, values in expected.items():
        assert [found[f"{name}@{k}"] for k in (1, 3, 5)] == pytest.approx(values[::2], rel=1e-6)


def test_a_small_case_worked_out():
    classes = Classes(["cat", "dog", "oak", "stone"], np.array([500, 10, 9, 1]), 520)
    tree = Hierarchy.of([("cat", "pet"), ("dog", "pet"), ("pet", "life"), ("oak", "life"), ("elm", "life")])
    names = ["dog", "cat", "elm", "oak", "stone"]
    truths, ranked = [[1], [0, 3], [2], [4]], [[0, 1, 2], [0, 1, 2], [1, 0, 2], [0, 3, 1]]
    found = measured(classes, names, truths, ranked, tree)
    third = 1 / np.log2(3)
    expected = {
        "p@1": 1 / 4,
        "p@5": 4 / 20,
        "r@3": 3 / 4,
        "ndcg@3": (1 + (third + 0.5) / (1 + third) + third) / 4,
    }
    expected |= {
        "accuracy/100+": 1,
        "accuracy/10-99": 1,
        "accuracy/1-9": 0,
        "unseen_labels": 1,
        "examples": 4,
    }
    expected |= {"tree_distance": (2 + 3) / 2, "mistakes_outside_hierarchy": 1}
    weight = 1 + (np.log(520) - 1) * 2.5**0.55 * (np.array([500, 9, 0, 1]) + 1.5) ** -0.55
    expected["psp@1"] = weight[0] / weight.sum()
    assert {name: found[name] for name in expected} == pytest.approx(expected)
