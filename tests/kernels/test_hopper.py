"""The Hopper kernel in the interpreter, beyond the contract."""

import dataclasses

import jax
import numpy as np
import pytest

import hypdist
from hypdist.kernels import selection
from hypdist.kernels.blocks import Shape
from hypdist.losses import plan
from tests.cases import Case, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hopper")]

HOPPER = {"implementation": "pallas-hopper"}


@pytest.mark.parametrize("dim, precision", [(128, "bfloat16x3"), (200, "highest"), (1024, "bfloat16")])
def test_wide_operands(dim, precision):
    case = Case("hyperboloid-busemann", dim=dim, batch=9, classes=70)
    tolerance = 2e-2 if precision == "bfloat16" else 1e-4
    assert_close(case.streamed(precision=precision, **HOPPER), case.dense(), tolerance)


@pytest.mark.parametrize("dim, size", [(8, 64), (8, 128), (130, 64)])
def test_several_blocks_shares_and_turns_of_the_ring(monkeypatch, dim, size):
    monkeypatch.setattr(
        plan, "select", lambda *args: dataclasses.replace(selection.select(*args), block=Shape(64, 520))
    )
    case = Case("pv", dim=dim, batch=65 if dim == 8 else 3, classes=530)
    assert_close(case.streamed(tile=(64, size), precision="bfloat16x3", **HOPPER), case.dense(), 2e-4)


@pytest.mark.parametrize("loss", ["binary", "sampled"])
def test_the_other_losses_equal_xlas(loss):
    case = Case("poincare-busemann", batch=5, classes=90)
    labels = np.array([[0, 89], [3, -1], [-1, -1], [64, 63], [7, 8]])

    def total(head, x, **options):
        if loss == "binary":
            return hypdist.binary_cross_entropy(head, x, labels, logit_bias=-2.0, **options).sum()
        sample = hypdist.sample_classes(jax.random.key(0), labels, 90, 70)
        return hypdist.cross_entropy(head, x, labels, sample=sample, **options).sum()

    found, expected = (
        jax.jit(jax.value_and_grad(total, (0, 1)), static_argnames="implementation")(
            case.head, case.x, implementation=implementation
        )
        for implementation in ("pallas-hopper", "xla")
    )
    assert_close(found, expected, 1e-5)


def test_a_kernel_that_does_not_wait_for_its_copies_is_caught(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.barrier_wait", lambda barrier: None)
    case = Case("linear", dim=11, batch=3, classes=5)
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(hypdist.cross_entropy(case.head, case.x, case.labels, **HOPPER))
