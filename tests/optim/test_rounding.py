import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hypdist
from hypdist.optim.rounding import stochastic_round
from tests.cases import new_head, on_mesh


def test_a_value_goes_to_one_of_its_neighbours_and_keeps_its_mean():
    values = jnp.array([1 + 2**-9, -3 - 3 * 2**-8, 0.5, 0, jnp.inf, jnp.nan])
    draws = jax.vmap(lambda step: stochastic_round(values, jnp.ones(6, jnp.bfloat16), step, 0))(
        jnp.arange(20_000)
    )
    draws = np.asarray(draws, np.float64)
    assert set(draws[:, 0]) == {1, 1 + 2**-7} and set(draws[:, 1]) == {-3, -3 - 2**-6}
    np.testing.assert_allclose(draws.mean(0), values, atol=2**-13)


@pytest.mark.parametrize("stochastic, moved", [(True, 0.1), (False, 0)])
def test_steps_too_small_for_the_type_count_on_average(stochastic, moved):
    rule = hypdist.riemannian_adam(1e-4, stochastic_rounding=stochastic)
    start = jnp.linspace(0.7, 2, 200).astype(jnp.bfloat16)

    def step(carry, _):
        updates, state = rule.update(jnp.ones_like(start), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (end, state), _ = jax.lax.scan(step, (start, rule.init(start)), length=1000)
    assert end.dtype == jnp.bfloat16
    assert state.mu.dtype == state.nu.dtype == (jnp.bfloat16 if stochastic else jnp.float32)
    assert np.mean(np.float32(start) - np.float32(end)) == pytest.approx(moved, abs=0.01)


@pytest.mark.parametrize("name", ["adam", pytest.param("adagrad", marks=pytest.mark.slow)])
def test_the_noise_is_the_same_on_any_mesh(name):
    gradient = np.random.default_rng(0).normal(size=(37, 4)).astype(np.float32)

    def trained(mesh):
        with on_mesh(mesh):
            head = new_head("cosine", 4, 37, param_dtype=jnp.bfloat16)
            grads = new_head("cosine", 4, 37, param_dtype=jnp.bfloat16)
            grads.set_weights({"kernel": gradient})
            rule = getattr(hypdist, f"riemannian_{name}")(1e-3, stochastic_rounding=True)
            optimizer, before = nnx.Optimizer(head, rule, wrt=nnx.Param), head.get_weights()["kernel"]
            update = nnx.jit(lambda head, optimizer, grads: optimizer.update(head, grads))
            for _ in range(3):
                update(head, optimizer, nnx.state(grads))
            assert (head.get_weights()["kernel"] != before).any()
            return head.get_weights()["kernel"]

    np.testing.assert_array_equal(trained(None), trained((2, 3)))
