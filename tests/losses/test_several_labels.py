import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import nnx

import hypdist
from tests.cases import Case, assert_close, linear_head_with_logits, on_mesh, unpadded

LABELS = np.array([[36, 0, 12], [-1, -1, -1], [5, -1, -1], [-1, 7, 7], [13, 12, 13], [1, 2, 3], [-1, -1, 36]])
HOT = (LABELS[:, :, None] == np.arange(37)).any(axis=1).astype(float)
SLOW = pytest.mark.slow


def softmax(logits):
    target = 0.9 * HOT / np.maximum(HOT.sum(1, keepdims=True), 1) + 0.1 / 37
    return optax.softmax_cross_entropy(logits, target) * HOT.any(axis=1)


LOSSES = {
    "softmax": (hypdist.cross_entropy, {"label_smoothing": 0.1}, softmax),
    "binary": (
        hypdist.binary_cross_entropy,
        {"logit_bias": -3.0},
        lambda logits: optax.sigmoid_binary_cross_entropy(logits - 3, HOT).sum(axis=1),
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "name, mesh, backend",
    [
        ("hyperboloid-busemann", (2, 3), {"tile": (4, 5)}),
        pytest.param("fgg", None, {"tile": (16, 16)}, marks=SLOW),
        pytest.param("distance", None, {"implementation": "pallas-tpu"}, marks=SLOW),
    ],
)
def test_losses_and_gradients_equal_optax_on_dense_logits(x64, loss, name, mesh, backend):
    function, options, dense = LOSSES[loss]

    def with_gradients(losses, weights):
        def total(*inputs):
            return (losses(*inputs) * (1 + case.row_weights)).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1, 2)))(weights, case.x, 0.7)

    with on_mesh(mesh):
        case = Case(name, dtype=np.float64)
        value, (d_head, *rest) = with_gradients(
            lambda head, x, c: function(head, x, LABELS, c, **options, **backend), case.head
        )
        found = value, (unpadded(case.head, d_head), *rest)
    assert_close(found, with_gradients(lambda *a: dense(case.reference_logits(*a)), case.weights), 1e-9)


def test_very_many_tiny_terms_add_up():
    head = linear_head_with_logits(np.full(100_000, -20.0))
    loss = hypdist.binary_cross_entropy(head, np.zeros((1, 1)), [[-1]])
    assert loss[0] == pytest.approx(100_000 * np.exp(-20), rel=1e-4)


def test_one_bad_label_spoils_only_its_row():
    head, x = linear_head_with_logits([0.0, 0.0]), np.zeros((2, 1))
    losses = jax.jit(hypdist.binary_cross_entropy)(head, x, np.array([[0, 2], [0, 1]]))
    np.testing.assert_allclose(losses, [np.nan, 2 * np.log(2)], rtol=1e-6)


@pytest.mark.parametrize("loss", [hypdist.cross_entropy, hypdist.binary_cross_entropy])
def test_a_label_matrix_is_read_as_one(loss):
    head, x = hypdist.heads.LinearHead(3, 4, rngs=nnx.Rngs(0)), np.eye(3, dtype=np.float32)
    marks = np.array([[0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]])
    expected = loss(head, x, ids := np.array([[1, 3, -1, -1], [2, -1, -1, -1], [-1] * 4]))
    for labels in (marks, marks > 0, marks * 1.0, scipy.sparse.csr_matrix(marks)):
        np.testing.assert_allclose(loss(head, x, labels), expected, rtol=1e-5)
    for labels in (marks, ids):
        np.testing.assert_allclose(jax.jit(loss)(head, x, labels), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="pass a matrix as booleans"):
        loss(hypdist.heads.LinearHead(3, 2, rngs=nnx.Rngs(0)), x, marks[:, :2])
