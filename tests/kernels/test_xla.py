"""The spelling that XLA gets on GPUs and TPUs, run on a CPU."""

import jax
import numpy as np
import pytest

import hypdist
from hypdist.kernels.workload import Device
from tests.cases import Case, assert_close, each, linear_head_with_logits, on_mesh, swept

XLA = {"implementation": "xla"}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Device, "of", lambda mesh: Device("gpu", "made up"))


@pytest.mark.parametrize("name", swept(each("poincare")))
def test_losses_and_gradients_equal_the_definition(x64, name):
    with on_mesh((2, 3)):
        case = Case(name, dtype=np.float64)
        assert_close(case.streamed(label_smoothing=0.1, tile=(3, 5), **XLA), case.dense(0.1), 1e-9)


@pytest.mark.parametrize(
    "precision, tile, tolerance",
    [("highest", None, 1e-4), ("bfloat16x3", (4, 16), 1e-4), ("bfloat16", (4, 16), 2e-2)],
)
@pytest.mark.slow
def test_each_precision(precision, tile, tolerance):
    case = Case("pv", dim=24)
    assert_close(case.streamed(precision=precision, tile=tile, **XLA), case.dense(), tolerance)


@pytest.mark.slow
def test_a_soft_cap():
    case = Case("linear")
    found = case.streamed(label_smoothing=0.1, softcap=1.5, tile=(4, 16), **XLA)
    assert_close(found, case.dense(0.1, 1.5), 2e-5)


@pytest.mark.slow
def test_the_binary_loss():
    case, marks = Case("fgg"), np.eye(37)[[3] * 7]

    def streamed(head, x):
        return hypdist.binary_cross_entropy(head, x, [[3]] * 7, tile=(4, 16), **XLA).sum()

    def dense(head, x):
        return (jax.nn.softplus(head(x)) - marks * head(x)).sum()

    assert_close(*(jax.value_and_grad(loss, (0, 1))(case.head, case.x) for loss in (streamed, dense)), 1e-4)


@pytest.mark.parametrize(
    "logits, x, loss", [([5.0], 0, 0), ([-300.0] * 3, 0, np.log(3)), ([1.0, 2.0], np.nan, np.nan)]
)
def test_no_other_class_very_low_ones_and_nan(logits, x, loss):
    found = hypdist.cross_entropy(linear_head_with_logits(logits), np.full((1, 1), x), [0], **XLA)
    np.testing.assert_allclose(found, [loss], rtol=1e-6)
