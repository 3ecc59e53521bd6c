"""A hyperbolic head in a Linen model, through flax's bridge."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import linen, nnx

import hypdist
from hypdist.heads import Head, HypRegressionPoincare
from hypdist.manifolds import Poincare

CLASSES, DIM = 1001, 16


def losses(head: Head, h: jax.Array, labels: jax.Array) -> jax.Array:
    return hypdist.cross_entropy(head, hypdist.lift(head, h, scale=0.25), labels)


class Model(linen.Module):
    @linen.compact
    def __call__(self, features: jax.Array, labels: jax.Array) -> jax.Array:
        h = linen.LayerNorm()(linen.Dense(DIM)(features))
        head = nnx.bridge.to_linen(HypRegressionPoincare, Poincare(), DIM, CLASSES, name="head")
        return head(h, labels, nnx_method=losses).mean()


rule = hypdist.riemannian_adam(0.03)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(variables: Any, state: Any, features: jax.Array, labels: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(Model().apply)(variables, features, labels)
    updates, state = rule.update(grads, state, variables)
    return optax.apply_updates(variables, updates), state, loss


features, labels = np.random.default_rng(0).normal(size=(8, 20)), np.arange(8) * 125
with jax.set_mesh(hypdist.make_mesh()):
    variables = jax.jit(Model().init)(jax.random.key(0), features, labels)
    state = rule.init(variables)
    for _ in range(40):
        variables, state, loss = jax.block_until_ready(step(variables, state, features, labels))
print(f"loss {loss:.3f}")
