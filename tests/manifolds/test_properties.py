"""One suite of properties for all four manifolds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import PartitionSpec as P

from hypdist.manifolds import Euclidean, Hyperboloid, Poincare, ProperVelocity
from hypdist.manifolds import isometry_mappings as maps
from tests.cases import on_mesh
from tools import reference

MANIFOLDS = [Poincare, Hyperboloid, ProperVelocity, Euclidean]
vectors = arrays(np.float64, (4, 3), elements=st.floats(-0.75, 0.75, width=32))
curvatures = st.sampled_from([0.01, 0.5, 1.0, 2.0])


def tangent_0(m, v):
    return jnp.concatenate([0 * v[..., :1], v], -1) if isinstance(m, Hyperboloid) else v


def identities(m, raw, c):
    """Pairs that are equal on any manifold."""
    a, b, u0, v0 = tangent_0(m, raw)
    x, y = m.expmap_0(a, c), m.expmap_0(b, c)
    origin = m.origin_like(x, c)
    u, v = m.ptransp_0(u0, x, c), m.ptransp_0(v0, x, c)
    moved = m.ptransp(v, x, y, c)
    velocity = jax.jvp(lambda t: m.expmap(t * v, x, c), (0.0,), (1.0,))[1]
    half_square = jax.grad(lambda p: m.dist(p, y, c) ** 2 / 2)
    return {
        "on the manifold": (1.0 * m.is_in_manifold(m.expmap(v, x, c), c), 1.0),
        "proj fixes points": (m.proj(x, c), x),
        "log undoes exp": (m.logmap(m.expmap(v, x, c), x, c), v),
        "exp undoes log": (m.expmap(m.logmap(y, x, c), x, c), y),
        "log_0 undoes exp_0": (m.logmap_0(x, c), a),
        "exp_0 is exp at the origin": (m.expmap(a, origin, c), x),
        "geodesics have their speed": (m.dist(x, m.expmap(v, x, c), c), m.tangent_norm(v, x, c)),
        "exp starts with its velocity": (velocity, v),
        "retraction too": (jax.jvp(lambda t: m.retraction(t * v, x, c), (0.0,), (1.0,))[1], v),
        "dist is symmetric": (m.dist(x, y, c), m.dist(y, x, c)),
        "dist_0": (m.dist_0(x, c), m.dist(origin, x, c)),
        "triangle inequality": (jnp.maximum(m.dist(x, y, c) - m.dist_0(x, c) - m.dist_0(y, c), 0), 0.0),
        "addition is a translation": (m.addition(x, y, c), m.expmap(m.ptransp_0(b, x, c), x, c)),
        "left cancellation": (m.addition(m.scalar_mul(-1.0, x, c), m.addition(x, y, c), c), y),
        "scalar_mul": (m.scalar_mul(2.0, x, c), m.addition(x, x, c)),
        "ptransp_0": (m.ptransp(v0, origin, x, c), v),
        "transport keeps the metric": (
            m.tangent_inner(m.ptransp(u, x, y, c), moved, y, c),
            m.tangent_inner(u, v, x, c),
        ),
        "transport follows the geodesic": (m.ptransp(m.logmap(y, x, c), x, y, c), -m.logmap(x, y, c)),
        "transport goes back": (m.ptransp(moved, y, x, c), v),
        "transport is tangent": (m.tangent_proj(moved, y, c), moved),
        "tangent_proj is idempotent": (
            m.tangent_proj(m.tangent_proj(u0, x, c), x, c),
            m.tangent_proj(u0, x, c),
        ),
        "rgrad represents the derivative": (m.tangent_inner(m.egrad2rgrad(y, x, c), v, x, c), y @ v),
        "the gradient of distance": (m.egrad2rgrad(half_square(x), x, c), -m.logmap(y, x, c)),
    }


@functools.cache
def compiled(cls):
    return jax.jit(functools.partial(identities, cls(jnp.float64)))


@pytest.mark.parametrize("cls", MANIFOLDS)
@given(raw=vectors, c=curvatures)
def test_identities(cls, raw, c):
    with jax.enable_x64():
        for name, (found, expected) in compiled(cls)(raw, c).items():
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8, equal_nan=False, err_msg=name)


@given(raw=vectors, c=curvatures)
def test_the_models_are_isometric(raw, c):
    with jax.enable_x64():
        ball, sheet, velocity = (cls(jnp.float64) for cls in MANIFOLDS[:3])
        x = ball.expmap_0(raw, c)
        h, u = maps.poincare_to_hyperboloid(x, c), maps.poincare_to_pv(x, c)
        distance = 2 / c**0.5 * np.arctanh(c**0.5 * np.linalg.norm(reference.mobius_add(-x[0], x[1], c)))
        ideal = np.array([0.6, 0, 0.8])
        for found, expected in [
            (ball.addition(x[0], x[1], c), reference.mobius_add(x[0], x[1], c)),
            (ball.dist(x[0], x[1], c), distance),
            (sheet.dist(h[0], h[1], c), distance),
            (velocity.dist(u[0], u[1], c), distance),
            (maps.hyperboloid_to_poincare(h, c), x),
            (maps.pv_to_poincare(u, c), x),
            (maps.pv_to_hyperboloid(maps.hyperboloid_to_pv(h, c), c), h),
            (ball.busemann(x, ideal, c), sheet.busemann(h, ideal, c)),
            (ball.conformal_factor(x, c), 1 + c**0.5 * h[:, :1]),
        ]:
            np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("cls", [Poincare, Hyperboloid])
def test_busemann_is_the_limit_of_distances(x64, cls):
    m, ideal = cls(jnp.float64), np.array([0.6, 0, 0.8])
    x = m.expmap_0(tangent_0(m, jnp.array([0.3, -0.5, 0.4])), 0.7)
    far = m.expmap_0(tangent_0(m, 20 / m.origin_stretch * ideal), 0.7)
    np.testing.assert_allclose(m.busemann(x, ideal, 0.7), m.dist(x, far, 0.7) - 20, atol=1e-6)


@pytest.mark.parametrize("limit", [None, 0.05])
@pytest.mark.parametrize(
    "cls, name", [(Poincare, "poincare-pp"), (Hyperboloid, "hyperboloid"), (ProperVelocity, "pv")]
)
def test_compute_mlr(x64, cls, name, limit):
    m, rng = cls(jnp.float64), np.random.default_rng(0)
    x = m.expmap_0(tangent_0(m, rng.normal(size=(6, 3))), 0.7)
    weights = {"kernel": rng.normal(size=(5, 3)), "bias": rng.normal(size=(5, 1)) / 3}
    found = (m.compute_mlr_pp if cls is Poincare else m.compute_mlr)(x, *weights.values(), 0.7, limit, 50.0)
    expected = reference.logits(name, weights, x, 0.7, tangent=False, limit=limit and limit * np.log(2.0**53))
    np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("cls", MANIFOLDS)
@pytest.mark.slow
def test_methods_batch_vmap_and_keep_sharding(cls):
    m = cls()

    def methods(a, b):
        x, y = m.expmap_0(tangent_0(m, a), 0.7), m.expmap_0(tangent_0(m, b), 0.7)
        v = m.logmap(y, x, 0.7)
        return [
            *(method(x, y, 0.7) for method in (m.addition, m.dist)),
            *(method(x, 0.7) for method in (m.proj, m.dist_0, m.logmap_0, m.is_in_manifold)),
            *(
                method(v, x, 0.7)
                for method in (m.expmap, m.retraction, m.tangent_norm, m.tangent_proj, m.egrad2rgrad)
            ),
            m.scalar_mul(a[..., 0], x, 0.7),
            m.ptransp(v, x, y, 0.7),
            m.ptransp_0(m.logmap_0(x, 0.7), y, 0.7),
        ]

    inputs = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 8, 3)).astype(np.float32)
    one_by_one = jax.jit(jax.vmap(methods))(*inputs)
    with on_mesh((2, 4)):
        sharded = jax.jit(methods)(*jax.device_put(list(inputs), P("model")))
    for found, expected in zip(sharded, one_by_one, strict=True):
        assert found.sharding.spec[0] == "model"
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("cls", MANIFOLDS[:3])
@pytest.mark.parametrize("radius", [0, 8])
def test_a_short_step_in_float32_keeps_the_length_of_what_it_transports(cls, radius):
    m, rng = cls(), np.random.default_rng(0)

    @jax.jit
    def lengths(direction, raw):
        x = m.expmap_0(tangent_0(m, radius / m.origin_stretch * direction), 1.0)
        v = m.ptransp_0(tangent_0(m, raw), x, 1.0)
        y = m.expmap(0.01 * v, x, 1.0)
        return m.tangent_norm(m.ptransp(v, x, y, 1.0), y, 1.0), m.origin_stretch * jnp.linalg.norm(
            raw, axis=1
        )

    direction, raw = rng.normal(size=(2, 50, 4))
    np.testing.assert_allclose(
        *lengths(direction / np.linalg.norm(direction, axis=1, keepdims=True), raw), rtol=5e-3
    )


def test_points_off_the_manifold_are_recognised_and_projected():
    outside = jnp.array([3.0, 4.0])
    assert not Poincare().is_in_manifold(outside, 4.0)
    assert jnp.linalg.norm(Poincare().proj(outside, 4.0)) == pytest.approx(0.5 - 2 ** (-23 * 0.75), abs=1e-7)
    assert not Hyperboloid().is_in_manifold(outside, 1.0)
    assert not Hyperboloid().is_in_manifold(jnp.array([-1.0, 0.0]), 1.0)
    assert not ProperVelocity().is_in_manifold(outside * jnp.nan, 1.0)


@pytest.mark.parametrize("c", [0, -1.0, float("nan"), jnp.array([1.0, 2.0])])
def test_a_bad_curvature_is_an_error(c):
    with pytest.raises(ValueError, match="c must be"):
        Poincare().expmap_0(jnp.ones(2), c)
