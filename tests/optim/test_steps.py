import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hypdist
from hypdist import ManifoldParam, riemannian_adam, riemannian_sgd
from hypdist.manifolds import Euclidean, Hyperboloid, Poincare, ProperVelocity
from hypdist.manifolds import isometry_mappings as maps
from hypdist.optim import step
from hypdist.sharding.traffic import collective_bytes
from tests.cases import assert_close, on_mesh
from tools import reference

C = 0.7
FROM_BALL = {
    Poincare: lambda x, c: x,
    Hyperboloid: maps.poincare_to_hyperboloid,
    ProperVelocity: maps.poincare_to_pv,
}
BALL = np.random.default_rng(0).uniform(-0.4, 0.4, (2, 8, 3))


def run(tx, params, gradient, steps):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(gradient(params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def points(cls, dtype=jnp.float64, **metadata):
    start, goal = FROM_BALL[cls](jnp.asarray(BALL, dtype), C)
    manifold = cls(dtype)
    gradient = jax.grad(lambda params: jnp.sum(manifold.dist(params["p"][...], goal, C) ** 2))
    return {"p": ManifoldParam(start, manifold=manifold, curvature=C, **metadata)}, gradient, goal


SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("leaves", [1, 3])
@pytest.mark.parametrize(
    "ours, theirs",
    [
        (riemannian_adam(0.1), optax.adam(0.1)),
        (
            riemannian_adam(SCHEDULE, 0.8, 0.9, 1e-9, weight_decay=0.1),
            optax.adamw(SCHEDULE, 0.8, 0.9, 1e-9, weight_decay=0.1),
        ),
        (riemannian_sgd(1e6), optax.sgd(1e6)),
        (riemannian_sgd(1e6, momentum=0.9), optax.sgd(1e6, momentum=0.9)),
    ],
)
@pytest.mark.slow
def test_plain_leaves_equal_optax(ours, theirs, leaves, chained):
    params = [
        jnp.linspace(-1, 2, 4),
        jnp.array(0.5),
        ManifoldParam(jnp.ones(2), manifold=Euclidean(), curvature=0),
    ]
    ours = optax.chain(optax.clip_by_global_norm(1.0), ours) if chained else ours

    def gradient(params):
        return jax.tree.map(lambda x: 1e-8 * jnp.sin(3 * x), params)

    assert_close(run(ours, params[:leaves], gradient, 5), run(theirs, params[:leaves], gradient, 5), 2e-6)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("leaves", [1, 3])
def test_adam_on_the_ball_equals_its_definition(x64, leaves, chained):
    def add(x, y):
        return reference.mobius_add(x, y, C)

    def factor(x):
        return 2 / (1 - C * x @ x)

    x, euclidean = BALL[0, 0], 1e-8 * BALL[1, 0]
    m, v = np.zeros(3), 0
    for t in range(1, 6):
        g = euclidean / factor(x) ** 2
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * factor(x) ** 2 * g @ g
        step = -0.5 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        y = add(x, reference.ball_exp0(factor(x) / 2 * step, C))
        # gyr[y, −x] is linear, and equals −(y ⊕ −x) ⊕ (y ⊕ (−x ⊕ ·)) on the ball.
        m = add(-add(y, -x), add(y, add(-x, 1e7 * m))) / 1e7 * factor(x) / factor(y)
        x = y

    params = [
        ManifoldParam(jnp.array(BALL[0, 0]), manifold=Poincare(jnp.float64), curvature=C),
        *jnp.ones((2, 3)),
    ]
    tx = (
        optax.chain(optax.clip_by_global_norm(1.0), riemannian_adam(0.5)) if chained else riemannian_adam(0.5)
    )
    found = run(tx, params[:leaves], lambda params: jax.tree.map(lambda _: euclidean, params), 5)
    np.testing.assert_allclose(found[0][...], x, atol=1e-10)


@pytest.mark.parametrize("cls", [Hyperboloid, ProperVelocity])
@pytest.mark.parametrize("tx", [riemannian_adam(0.1, weight_decay=0.2), riemannian_sgd(0.1, momentum=0.9)])
@pytest.mark.slow
def test_the_path_is_the_same_in_every_model(x64, cls, tx):
    on_ball = run(tx, *points(Poincare)[:2], 10)["p"][...]
    np.testing.assert_allclose(run(tx, *points(cls)[:2], 10)["p"][...], FROM_BALL[cls](on_ball, C), atol=1e-9)


@pytest.mark.parametrize("cls", FROM_BALL)
@pytest.mark.parametrize("use_expmap", [True, False])
@pytest.mark.slow
def test_points_reach_their_goal_in_float32(cls, use_expmap):
    params, gradient, goal = points(cls, jnp.float32)
    tx = riemannian_adam(optax.linear_schedule(0.1, 0, 200), use_expmap=use_expmap)
    found = run(tx, params, gradient, 200)["p"][...]
    assert cls().is_in_manifold(found, C).all() and cls().dist(found, goal, C).max() < 1e-2


def test_the_retraction_is_a_straight_step(x64):
    params, gradient, _ = points(Poincare)
    x, g = params["p"][...], gradient(params)["p"][...]
    expected = x - 0.1 * g * (1 - C * np.sum(x * x, 1, keepdims=True)) ** 2 / 4
    np.testing.assert_allclose(
        run(riemannian_sgd(0.1, use_expmap=False), params, gradient, 1)["p"][...], expected
    )


@pytest.mark.parametrize("cls", FROM_BALL)
@pytest.mark.parametrize("optimizer", [riemannian_adam, riemannian_sgd])
def test_weight_decay_shortens_the_way_to_the_origin(x64, cls, optimizer):
    params, _, _ = points(cls)
    found = run(optimizer(0.5, weight_decay=0.2), params, lambda p: jax.tree.map(jnp.zeros_like, p), 1)
    np.testing.assert_allclose(
        found["p"][...], cls(jnp.float64).scalar_mul(0.9, params["p"][...], C), atol=1e-12
    )


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_leaves_are_updated_in_place_under_shard_map(kind):
    with on_mesh((2, 4), ("a", "b"), kind):
        model = nnx.Dict(points(Hyperboloid, jnp.float32, out_sharding=("b", None))[0])
        model.w = nnx.Param(jnp.ones((3, 8)), out_sharding=(None, ("a", "b")))
        optimizer = nnx.Optimizer(model, riemannian_adam(0.1), wrt=nnx.Param)
        graph, state = nnx.split((model, optimizer))

        def step(state):
            model, optimizer = nnx.merge(graph, state)
            optimizer.update(model, nnx.state(model))
            return nnx.state((model, optimizer))

        traced = jax.jit(step).trace(state)
        assert "shard_map" in str(traced.jaxpr) and collective_bytes(traced.lower().compile()) == 0
        for moments in (state[1]["opt_state"], jax.jit(step)(state)[1]["opt_state"]):
            shapes = [
                x.addressable_shards[0].data.shape for x in jax.tree.leaves((moments["mu"], moments["nu"]))
            ]
            assert shapes == [(2, 4), (3, 1), (2, 1), (3, 1)]


def test_a_table_of_several_blocks_steps_like_its_rows(x64):
    def result(copies):
        params, gradient, _ = points(Poincare)
        params, grads = jax.tree.map(lambda x: jnp.tile(x, (copies, 1)), (params, gradient(params)))
        return run(riemannian_adam(0.1), params, lambda _: grads, 2)["p"][...]

    np.testing.assert_allclose(result(30_000), np.tile(result(1), (30_000, 1)), atol=1e-12)


@pytest.mark.slow
def test_points_whose_coordinates_are_sharded():
    def result(spec):
        params, gradient, _ = points(Hyperboloid, jnp.float32)
        grads = jax.device_put(gradient(params), spec)
        return run(riemannian_adam(0.1), jax.device_put(params, spec), lambda _: grads, 2)

    with on_mesh((2, 2), kind=AxisType.Auto):
        assert_close(result(P("data", "model")), result(P()), 1e-6)


def test_bad_arguments():
    params, gradient, _ = points(Poincare, jnp.float32)
    tx = riemannian_sgd(0.1)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(gradient(params), tx.init(params))
    with pytest.raises(ValueError, match="store it in float32"):
        ManifoldParam(jnp.zeros(2, jnp.bfloat16), manifold=Poincare(), curvature=1.0)
    with pytest.raises(ValueError, match="beta2"):
        hypdist.riemannian_adam(0.1, beta2=1.0)


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 2e-5), (jnp.float64, 1e-11)])
@pytest.mark.parametrize(
    "tx", [riemannian_adam(0.3, weight_decay=0.1), riemannian_sgd(0.5), hypdist.riemannian_adagrad(0.3)]
)
@pytest.mark.slow
def test_a_step_in_the_span_equals_one_in_all_dimensions(x64, monkeypatch, tx, dtype, tolerance):
    rng = np.random.default_rng(0)
    start, pull = rng.normal(size=(2, 8, 20))
    start *= (
        np.array([0, 1e-9, 0.3, 0.6, 0.9, 0.99, 0.5, 0.5])[:, None] / np.linalg.norm(start, axis=1)[:, None]
    )
    pull[3], pull[6], pull[7] = (
        -2 * start[3],
        0,
        start[7] + 1e-4 * pull[7],
    )  # In line, none, and nearly in line.

    def path(dtype):
        params = {"p": ManifoldParam(jnp.asarray(start, dtype), manifold=Poincare(dtype), curvature=1.0)}
        gradient = jax.grad(lambda params: jnp.sum(params["p"][...] * pull.astype(dtype)))
        return run(tx, params, gradient, 4)["p"][...]

    found = path(dtype)
    monkeypatch.setattr(step, "step_in_span", lambda function, _, *arrays: function(*arrays))
    jax.clear_caches()
    np.testing.assert_allclose(found, path(jnp.float64), rtol=0, atol=tolerance)
    jax.clear_caches()
