import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from tests.cases import ALL, Case, linear_head_with_logits, on_mesh

SLOW = pytest.mark.slow


def sorted_ranks(logits, labels, exclude=None):
    """Where each of a row's labels comes in a stable sort of the classes that the row keeps."""
    ranks = []
    for row, (scores, own) in enumerate(zip(np.asarray(logits), labels, strict=True)):
        left_out = set() if exclude is None else set(exclude[row]) - set(own)
        order = [one for one in np.argsort(-scores, kind="stable") if one not in left_out]
        ranks.append([order.index(label) if label >= 0 else -1 for label in own])
    return np.array(ranks)


@pytest.mark.parametrize(
    "shape, kind, tile",
    [
        ((2, 3), AxisType.Explicit, (3, 7)),
        pytest.param(None, None, None, marks=SLOW),
        pytest.param((1, 8), AxisType.Auto, (2, 16), marks=SLOW),
        pytest.param((8, 1), AxisType.Explicit, None, marks=[SLOW, pytest.mark.sweep]),
    ],
)
def test_ties_and_exclusions_rank_as_in_a_stable_sort(shape, kind, tile):
    rng = np.random.default_rng(0)
    # Small integers multiply exactly, and most of their logits tie.
    table, x = (rng.integers(-2, 3, size).astype(np.float32) for size in [(101, 3), (9, 3)])
    labels, exclude = rng.integers(101, size=(9, 4)), rng.integers(-1, 101, (9, 60))
    labels[0], exclude[1, :2] = [100, 0, -1, 0], labels[1, :2]
    with on_mesh(shape, kind=kind):
        words = hypdist.Embedding(101, 3, rngs=nnx.Rngs(0))
        words.set_weights({"embedding": table})
        ranks = hypdist.label_ranks(words, x, labels, exclude=exclude, tile=tile)
    assert ranks.dtype == np.int32
    np.testing.assert_array_equal(ranks, sorted_ranks(x @ table.T, labels, exclude))


@SLOW
@pytest.mark.parametrize(
    "name, precision",
    [
        ("poincare", "highest"),
        ("cosine", "bfloat16"),
        *((name, "highest") for name in ALL if name != "poincare"),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_copies_of_a_class_tie_although_their_logits_are_rounded(optimized, name, precision):
    """Classes 0 to 10 repeat 91 times, so a class's copies come in order, after those of each better one."""
    labels = np.random.default_rng(0).integers(1001, size=(37, 2))
    with on_mesh((2, 3)):
        case = Case(name, dim=70, classes=1001, batch=37)
        axes = case.head.class_dims
        weights = {
            key: np.take(value, np.arange(1001) % 11, axes[key]) for key, value in case.weights.items()
        }
        case.head.set_weights(weights)
        ranks = hypdist.label_ranks(case.head, case.x, labels, case.c, precision=precision, tile=(7, 150))
    np.testing.assert_array_equal(np.asarray(ranks) % 91, labels // 11)
    if precision == "highest":
        with jax.enable_x64():
            exact = jax.tree.map(np.float64, (weights, case.x, case.c))
            logits = np.asarray(jax.jit(case.reference_logits)(*exact))[:, np.arange(1001) % 11]
        np.testing.assert_array_equal(ranks, sorted_ranks(logits, labels))


@SLOW
@pytest.mark.sweep
def test_copies_tie_for_a_single_row_too(optimized):
    rng = np.random.default_rng(0)
    distinct, x = (rng.normal(size=size).astype(np.float32) for size in [(100, 7), (1, 100)])
    copies, labels = np.arange(1003) % 7, np.arange(995, 1003)[None]
    ranks = hypdist.label_ranks(hypdist.heads.MatrixHead(distinct[:, copies], transposed=True), x, labels)
    np.testing.assert_array_equal(ranks, sorted_ranks((x @ distinct)[:, copies], labels))


@SLOW
def test_the_best_classes_have_the_first_ranks():
    case = Case("hyperboloid-busemann", classes=20_000, batch=6)
    x, exclude = case.x.reshape(2, 3, -1), np.arange(0, 6000, 100).reshape(2, 3, 10)
    _, best = hypdist.top_k(case.head, x, 5, exclude=exclude)
    ranks = hypdist.label_ranks(case.head, x, best, exclude=exclude)
    np.testing.assert_array_equal(ranks, np.broadcast_to(np.arange(5), (2, 3, 5)))


def test_a_nan_or_a_traced_id_out_of_range_is_never_a_hit():
    head = linear_head_with_logits([1.0, 3.0, -np.inf, 2.0])
    x = np.float32([[0], [0], [np.nan], [0], [0], [0], [0]])
    labels, exclude = np.array([1, 2, 1, 4, -2, 1, -100]), np.array([-1, 0, 0, -1, -1, 9, -1])
    ranks = jax.jit(hypdist.label_ranks, static_argnames="ignore_index")
    assert ranks(head, x, labels, exclude=exclude, ignore_index=-100).tolist() == [0, 2, 2, 4, 4, 4, -1]
    with pytest.raises(ValueError, match="label 4 is not a class"):
        hypdist.label_ranks(head, x[:4], labels[:4])


def test_an_empty_batch_has_no_ranks():
    assert hypdist.label_ranks(np.eye(3), np.zeros((0, 3)), np.zeros((0, 2), int)).shape == (0, 2)
