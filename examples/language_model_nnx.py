"""A language model in nnx, with tied embeddings, a z-loss, ignored targets and a decay mask."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hypdist

VOCABULARY, DIM = 1001, 32


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = hypdist.Embedding(VOCABULARY, DIM, rngs=rngs)  # Its rows are split over the devices.
        self.body = nnx.Sequential(nnx.Linear(DIM, DIM, rngs=rngs), nnx.LayerNorm(DIM, rngs=rngs))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.body(self.words(tokens))


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    def mean_loss(model: Model) -> jax.Array:
        losses, z = hypdist.cross_entropy(
            model.words, model(tokens), targets, ignore_index=-100, return_logsumexp=True
        )
        return (losses + 1e-4 * z**2).sum() / (targets != -100).sum()

    loss, grads = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, grads)
    return loss


tokens = jnp.arange(24).reshape(4, 6)
targets = jnp.where(jnp.arange(6) < 5, tokens + 1, -100)
with jax.set_mesh(hypdist.make_mesh()):
    model = Model(nnx.Rngs(0))
    rule = hypdist.riemannian_adam(
        0.02, weight_decay=0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    )
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    for _ in range(40):
        loss = float(step(model, optimizer, tokens, targets))
    following = np.asarray(hypdist.top_k(model.words, model(tokens), 1)[1])
print(f"loss {loss:.3f}; after {tokens[0, :5]} come {following[0, :5, 0]}")
