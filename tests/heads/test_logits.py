"""Dense logits and their gradients, against the definitions and against hyperbolix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hypdist
from tests.cases import ALL, CLAMPED, HYPERBOLIC, Case, assert_close, new_head, unpadded


def with_gradients(logits, parameters, case):
    """Logits, and the gradients of a fixed random mix of them."""

    def run(*inputs):
        values, pull_back = jax.vjp(logits, *inputs)
        return values, *pull_back(
            jnp.asarray(np.random.default_rng(1).normal(size=values.shape), values.dtype)
        )

    return jax.jit(run)(parameters, case.x, case.c)


def ours(case, call=lambda head, x, c: head(x, c)):
    values, d_head, *rest = with_gradients(call, case.head, case)
    return values, unpadded(case.head, d_head), *rest


@pytest.mark.parametrize("tangent", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", ALL)
def test_equal_the_definition(x64, name, tangent):
    case = Case(name, dtype=jnp.float64, tangent=tangent, distance=6)
    assert_close(ours(case), with_gradients(case.reference_logits, case.weights, case), 1e-9)


@pytest.mark.parametrize("name", CLAMPED)
@pytest.mark.slow
def test_equal_the_definition_with_the_clamp_on(x64, name):
    case = Case(name, dtype=jnp.float64, clamp=0.04, distance=4, options={"smoothing_factor": 5.0})
    expected = with_gradients(case.reference_logits, case.weights, case)
    assert_close(ours(case), expected, 1e-9)
    case.clamp = None
    assert np.abs(case.reference_logits(case.weights, case.x, case.c) - expected[0]).max() > 0.5


@pytest.mark.parametrize("tangent", [False, True])
@pytest.mark.parametrize("name", [name for name in HYPERBOLIC if name != "distance"])  # hyperbolix has none.
@pytest.mark.slow
def test_equal_hyperbolix(x64, name, tangent):
    hyperbolix = pytest.importorskip("hyperbolix")
    case = Case(name, dtype=jnp.float64, tangent=tangent, distance=6)
    head, options = case.head, {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
    arguments = [head.in_dim, head.out_dim]
    if name != "fgg":
        arguments.insert(0, getattr(hyperbolix.manifolds, type(head.manifold).__name__)(jnp.float64))
        options["input_space"] = head.input_space
    peer = getattr(hyperbolix.nn_layers, type(head).__name__)(*arguments, **options)
    assert {k: v.shape for k, v in nnx.state(peer).items()} == {k: v.shape for k, v in case.weights.items()}
    nnx.update(peer, jax.tree.map(jnp.asarray, case.weights))

    def call(head, x, c):
        # hyperbolix continues this one head off the sheet by another formula than x₀ − x_s · ẑ, so the
        # gradients are compared along the sheet, where the geometry defines them.
        along_sheet = name == "hyperboloid-busemann" and not tangent
        return head(case.head.manifold.proj(x, c) if along_sheet else x, c)

    values, d_peer, *rest = with_gradients(call, peer, case)
    assert_close(ours(case, call), (values, unpadded(head, d_peer), *rest), 1e-9)


@pytest.mark.parametrize("name", [name for name in HYPERBOLIC if name != "fgg"])
def test_far_tangent_inputs_stay_distinct(name):
    head = Case(name, c=1.0).head
    x = np.array([4, 8, 16], np.float32)[:, None] * np.eye(head.in_dim, dtype=np.float32)[-1]
    assert np.abs(np.diff(head(x), axis=0)).max(axis=1).min() > 2


@pytest.mark.parametrize(
    "name", ["poincare-pp", "hyperboloid", "pv", "poincare-busemann", "hyperboloid-busemann"]
)
def test_lift_puts_activations_at_their_capped_distance(name):
    head = new_head(name, 512, 3, tangent=False)
    h = np.random.default_rng(0).normal(size=(2, 512))
    h *= np.array([[2.0], [512**0.5]]) / np.linalg.norm(h, axis=1, keepdims=True)
    x = hypdist.lift(head, h, c=0.5, scale=0.5, max_norm=5.0)
    np.testing.assert_allclose(head.manifold.dist_0(x, 0.5), [1, 5], rtol=1e-4)
    twin = new_head(name, 512, 3, tangent=True)
    assert_close(twin(hypdist.lift(twin, h, c=0.5, scale=0.5, max_norm=5.0), 0.5), head(x, 0.5), 1e-4)
