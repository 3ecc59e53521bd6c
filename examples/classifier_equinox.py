"""A hyperbolic head in an Equinox model. A head is a pytree, and so is simply a field."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from flax import nnx

import hypdist
from hypdist.heads import DistanceHead
from hypdist.manifolds import Poincare

CLASSES, DIM = 1001, 16


class Model(eqx.Module):
    body: eqx.nn.MLP
    head: DistanceHead

    def __call__(self, features: jax.Array) -> jax.Array:
        return hypdist.lift(self.head, jax.vmap(self.body)(features))


def mean_loss(model: Model, features: jax.Array, labels: jax.Array) -> jax.Array:
    return hypdist.cross_entropy(model.head, model(features), labels, logit_scale=8.0).mean()


rule = hypdist.riemannian_adam(0.03)


@eqx.filter_jit
def step(model: Model, state: Any, features: Any, labels: Any) -> tuple[Model, Any, jax.Array]:
    loss, grads = eqx.filter_value_and_grad(mean_loss)(model, features, labels)
    updates, state = rule.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state, loss


features, labels = np.random.default_rng(0).normal(size=(8, 20)), np.arange(8) * 125
with jax.set_mesh(hypdist.make_mesh()):
    head = DistanceHead(Poincare(), DIM, CLASSES, rngs=nnx.Rngs(0))
    model = Model(eqx.nn.MLP(20, DIM, 32, 1, key=jax.random.key(0)), head)
    state = rule.init(eqx.filter(model, eqx.is_array))
    for _ in range(60):
        model, state, loss = jax.block_until_ready(step(model, state, features, labels))
print(f"loss {loss:.3f}")
