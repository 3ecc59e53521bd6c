import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hypdist.kernels import polynomials
from hypdist.kernels.gpu.links import spelling
from hypdist.kernels.links import Acosh, Asinh, Identity, Logarithm

SIZES = np.geomspace(1e-30, 1e36, 20_001, dtype=np.float32)


def test_the_polynomial_logarithm():
    x = np.concatenate([SIZES, np.linspace(0.5, 2, 20_001, dtype=np.float32)])
    np.testing.assert_allclose(jax.jit(polynomials.log)(x), np.log(x.astype(np.float64)), rtol=3e-7)


@pytest.mark.parametrize("log", [jnp.log, polynomials.log])
def test_asinh_keeps_its_relative_accuracy_at_every_size(log):
    a = np.concatenate([SIZES, -SIZES, np.zeros(1, np.float32)])
    value, slope = jax.jit(lambda a: Asinh()(a, a, log))(a)
    np.testing.assert_allclose(value, np.arcsinh(a.astype(np.float64)), rtol=2e-6)
    np.testing.assert_allclose(slope, 1 / np.hypot(1, a.astype(np.float64)), rtol=1e-6)


@pytest.mark.parametrize("factor, beta", [(1.0, 50.0), (0.1, 2.0), (0.05, 0.1)])
def test_the_clamp_in_float32(factor, beta):
    limit = factor * np.log(2.0**24)
    a = (limit + np.concatenate([np.linspace(-0.501, 30, 3000) / beta, [1e30]])).astype(np.float32)
    a = np.concatenate([a, -a])
    value, slope = jax.jit(lambda a: Asinh(factor, beta)(a, a, polynomials.log))(a)

    excess = beta * (np.abs(a.astype(np.float64)) - np.float32(limit))
    clamped = np.where(excess > 0, np.sign(a) * (limit - np.logaddexp(0, -excess) / beta), a)
    np.testing.assert_allclose(value, np.arcsinh(clamped), rtol=1e-6, atol=2e-6)
    expected = np.where(excess > 0, np.exp(-np.logaddexp(0, excess)), 1) / np.hypot(1, clamped)
    np.testing.assert_allclose(slope, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("link", [Asinh(), Asinh(1.0), Logarithm()])
def test_no_link_hides_a_nan(link):
    assert np.isnan(jax.jit(lambda a: link(a, jnp.ones(1), polynomials.log)[0])(jnp.array([jnp.nan])))


def test_the_polynomial_exponential():
    x = np.concatenate([-SIZES[SIZES < 87], np.linspace(-3, 3, 20_001, dtype=np.float32)])
    error = np.abs(jax.jit(polynomials.exp)(x) / np.exp(x.astype(np.float64)) - 1)
    assert np.all(error < 3e-7 + 1e-7 * np.abs(x))
    ends = jax.jit(polynomials.exp)(jnp.array([0, -jnp.inf, -1e30, -200, jnp.nan]))
    np.testing.assert_array_equal(ends, [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("link", [Logarithm(), Acosh(), Asinh(), Asinh(1.0), Identity()])
def test_a_gpus_spelling_equals_the_definition_at_every_size(link):
    a = np.concatenate([SIZES[SIZES < 1e34], -SIZES[SIZES < 1e34], [np.nan]], dtype=np.float32)
    floor = np.float32(1 + 2**-22 if link == Acosh() else 1e-17)
    apply, unit, slope_unit = spelling(link)
    with jax.enable_x64():
        value, slope = (
            link(a.astype(np.float64), floor) if link != Asinh(1.0) else link(jnp.asarray(a), floor)
        )
    linked = apply(jnp.asarray(a), floor)
    np.testing.assert_allclose(unit * linked.value, value, rtol=1e-6, atol=3e-7)
    np.testing.assert_allclose(slope_unit * np.float64(linked.slope), slope, rtol=2e-4)
    power, sloped = (part[:-1] for part in linked.exp(jnp.full_like(a, -2), 3.0))
    np.testing.assert_allclose(power, 3 * np.exp(-2), rtol=1e-5)
    np.testing.assert_allclose(sloped, 3 * np.exp(-2) * linked.slope[:-1], rtol=1e-5)
