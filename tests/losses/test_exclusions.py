import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.losses.ranking import normalized_top_k
from tests.cases import Case, assert_close, linear_head_with_logits, on_mesh
from tests.kernels.test_contract import GPU, TILES

LABELS = np.array([[36, 2], [-1, -1], [0, -1], [5, 6], [9, -1], [1, -1], [20, -1]])
EXCLUDE = np.array([[2, 3, 3], [1, 2, 3], [-1, -1, -1], [36, -1, 0], [9, 10, 30], [0, 2, -1], [19, 21, -1]])


def marks(ids):
    return (ids[:, :, None] == np.arange(37)).any(axis=1)


def dense(logits, loss, smoothing):
    targets = marks(LABELS)
    kept = targets | ~marks(EXCLUDE)
    if loss is hypdist.binary_cross_entropy:
        return jnp.sum(jax.nn.softplus(logits) - targets * logits, axis=1, where=kept)
    logarithms = jnp.where(kept, logits - jax.nn.logsumexp(logits, 1, where=kept, keepdims=True), 0)
    shares = (1 - smoothing) * targets / np.maximum(targets.sum(1, keepdims=True), 1)
    return -jnp.sum((shares + smoothing / kept.sum(1, keepdims=True)) * logarithms, axis=1) * targets.any(1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "loss, smoothing, mesh, backend",
    [
        (hypdist.cross_entropy, 0.2, (2, 3), "xla"),
        slow(hypdist.binary_cross_entropy, 0, (2, 2), "xla"),
        *(slow(hypdist.cross_entropy, 0, None, name) for name in [*TILES][1:]),
    ],
)
def test_losses_and_gradients_are_those_of_a_head_without_the_classes(
    request, loss, smoothing, mesh, backend
):
    if backend in GPU:
        request.getfixturevalue("gpu_interpreter")
    options = {"implementation": backend, "tile": TILES[backend]} | (
        {"label_smoothing": 0.2} if smoothing else {}
    )

    def both(function):
        return jax.jit(jax.value_and_grad(lambda *given: function(*given) @ case.row_weights, (0, 1)))

    with on_mesh(mesh, kind=jax.sharding.AxisType.Auto):
        case = Case("hyperboloid-busemann")
        found = both(lambda head, x: loss(head, x, LABELS, exclude=EXCLUDE, **options))(case.head, case.x)
        expected = both(lambda head, x: dense(head(x), loss, smoothing))(case.head, case.x)
    assert_close(found, expected, 1e-4)


def test_a_class_that_would_drown_the_rest_leaves_no_trace():
    head, x = linear_head_with_logits([200.0, 1.0, 0.0]), np.zeros((1, 1))
    sample = hypdist.sample_classes(jax.random.key(0), np.array([1]), 3, 3)
    for options in {}, {"sample": sample}:
        assert hypdist.cross_entropy(head, x, [1], exclude=[0], **options)[0] == pytest.approx(
            np.log1p(np.exp(-1))
        )
    with pytest.raises(ValueError, match=r"exclude .* label 3 is not a class"):
        hypdist.top_k(head, x, 1, exclude=[3])
    assert np.isnan(jax.jit(lambda ids: hypdist.cross_entropy(head, x, [1], exclude=ids))(np.array([3]))[0])


def test_a_ranking_leaves_them_out_and_normalises_over_the_rest():
    with on_mesh((2, 3)):
        case = Case("pv")
        logits = np.where(marks(EXCLUDE), -np.inf, case.head(case.x))
        scores, ids = hypdist.top_k(case.head, case.x, 36, exclude=EXCLUDE, tile=(2, 5))
        logarithms, _, totals = normalized_top_k(case.head, case.x, 3, None, EXCLUDE, 2.0, tile=(2, 5))
    best, order = jax.lax.top_k(logits, 36)
    np.testing.assert_allclose(scores, best, atol=1e-5)
    np.testing.assert_array_equal(ids, np.where(np.isinf(best), -1, order))
    np.testing.assert_allclose(logarithms, jax.lax.top_k(jax.nn.log_softmax(2 * logits), 3)[0], atol=1e-5)
    np.testing.assert_allclose(totals[:, 0], jax.nn.logsumexp(2 * logits, axis=1), atol=1e-5)


@pytest.mark.slow
def test_a_fused_step_takes_them():
    case = Case("linear")
    expected = hypdist.cross_entropy(case.head, case.x, LABELS, exclude=EXCLUDE)
    step = functools.partial(hypdist.fused_step, labels=LABELS, exclude=EXCLUDE, encode=lambda _: case.x)
    optimizer = nnx.Optimizer(case.head, hypdist.riemannian_sgd(1.0), wrt=nnx.Param)
    bias = jax.grad(lambda head: dense(head(case.x), None, 0).sum() / 6)(case.head).bias[...]
    assert_close(step(case.head, optimizer, case.head), expected, 1e-5)
    assert_close(case.head.bias[...], case.weights["bias"] - bias, 1e-5)
