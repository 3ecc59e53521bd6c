import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import hypdist
from tests.cases import ALL, Case, assert_close, linear_head_with_logits, on_mesh


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
@pytest.mark.sweep_beyond(4)
def test_equals_sorting_the_definition(x64, name):
    with on_mesh((2, 3)):
        case = Case(name, classes=4000, dtype=np.float64)
        scores, ids = hypdist.top_k(case.head, case.x, 3, case.c, tile=(3, 500))
    expected = jax.lax.top_k(jax.jit(case.reference_logits)(case.weights, case.x, case.c), 3)
    np.testing.assert_array_equal(ids, expected[1])
    assert_close(scores, expected[0], 1e-9)


@pytest.mark.parametrize("shape, kind", [(None, None), ((1, 8), AxisType.Explicit), ((2, 3), AxisType.Auto)])
def test_ties_go_to_the_lower_id(shape, kind):
    logits = np.random.default_rng(0).integers(-700, 0, 30_001).astype(np.float32) // 2
    with on_mesh(shape, kind=kind):
        _, ids = hypdist.top_k(linear_head_with_logits(logits), np.zeros((2, 3, 1)), 20)
    np.testing.assert_array_equal(ids, np.broadcast_to(np.argsort(-logits, kind="stable")[:20], (2, 3, 20)))


def test_the_best_may_all_be_neighbours():
    _, ids = hypdist.top_k(linear_head_with_logits(np.arange(5003.0)), np.zeros(1), 5)
    np.testing.assert_array_equal(ids, [5002, 5001, 5000, 4999, 4998])


@pytest.mark.parametrize("classes", [3, 10])
def test_padding_never_ranks(classes):
    with on_mesh((1, 4)):
        head = linear_head_with_logits(-1.0 - np.arange(classes))
        _, ids = hypdist.top_k(head, np.zeros(1), classes)
        with pytest.raises(ValueError, match=f"class count {classes}"):
            hypdist.top_k(head, np.zeros(1), classes + 1)
    np.testing.assert_array_equal(ids, np.arange(classes))
