"""A language model's tied table of 256,000 × 2,048 in bfloat16, with a soft cap and split sequences.

    python examples/large_vocabulary.py plan
    python examples/large_vocabulary.py train --vocabulary 1000 --dim 32 --batch 2 --length 16

`plan` compiles a training step for eight H100s, and prints each card's memory beside a dense head's. It needs
JAX's CUDA plugin, but no card. `train` runs the same step on the devices at hand, to memorise one batch of
distinct random tokens. So it needs a vocabulary of at least batch × (length + 1).
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import hypdist

SOFTCAP = 30.0
TOKENS = P(None, "sequence")  # (batch, length)

Loss = Callable[[nnx.Embed, jax.Array, jax.Array], jax.Array]


class Model(nnx.Module):
    """One layer stands in for your transformer, so nearly all the memory is the head's."""

    def __init__(self, vocabulary: int, dim: int) -> None:
        rngs, sharded = nnx.Rngs(0), {"out_sharding": ("model", None)}
        self.words = nnx.Embed(
            vocabulary, dim, param_dtype=jnp.bfloat16, embedding_metadata=sharded, rngs=rngs
        )
        self.body = nnx.Linear(dim, dim, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.body(self.words(tokens))


def streamed(words: nnx.Embed, x: jax.Array, targets: jax.Array, **options: Any) -> jax.Array:
    """hypdist's loss, which scores a block of the vocabulary at a time."""
    return hypdist.cross_entropy(
        words, x, targets, softcap=SOFTCAP, batch_axes=TOKENS, precision="bfloat16", **options
    )


def dense(words: nnx.Embed, x: jax.Array, targets: jax.Array) -> jax.Array:
    """The same loss computed the usual way, from all the logits at once."""
    logits = jax.lax.with_sharding_constraint(words.attend(x), P(*TOKENS, "model")).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(SOFTCAP * jnp.tanh(logits / SOFTCAP), targets)


def build(vocabulary: int, dim: int) -> tuple[Model, nnx.Optimizer]:
    model, rule = Model(vocabulary, dim), hypdist.riemannian_adam(0.02, stochastic_rounding=True)
    return model, nnx.Optimizer(model, rule, wrt=nnx.Param)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step(
    loss: Loss, model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, targets: jax.Array
) -> tuple[Model, nnx.Optimizer, jax.Array]:
    value, grads = jax.value_and_grad(lambda model: loss(model.words, model(tokens), targets).mean())(model)
    optimizer.update(model, grads)
    return model, optimizer, value


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    """Each sequence is split in two, if the devices allow it. The other axis splits the vocabulary."""
    shape = (2 if len(devices) % 2 == 0 else 1, -1)
    return Mesh(np.reshape(devices, shape), ("sequence", "model"), axis_types=(AxisType.Auto,) * 2)


def plan(vocabulary: int, dim: int, batch: int, length: int) -> None:
    gpus = hypdist.testing.compile_only_devices("h100", 8)
    if gpus is None:
        sys.exit("plan needs JAX's CUDA plugin; install hypdist's extra: pip install \".[cuda12]\"")
    losses = {
        "dense": dense,
        "hypdist on XLA": functools.partial(streamed, implementation="xla"),
        "hypdist's kernel": functools.partial(streamed, implementation="pallas"),
    }
    with jax.set_mesh(mesh_of(gpus)), jax.default_device(gpus[0]):
        model, optimizer = nnx.eval_shape(lambda: build(vocabulary, dim))
        tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32, sharding=TOKENS)
        for name, loss in losses.items():
            memory: Any = step.lower(loss, model, optimizer, tokens, tokens).compile().memory_analysis()
            kept, temporary = memory.argument_size_in_bytes / 2**20, memory.temp_size_in_bytes / 2**20
            print(f"{name}: {kept:,.0f} MiB of weights and moments, {temporary:,.0f} MiB of temporaries")


def train(vocabulary: int, dim: int, batch: int, length: int) -> None:
    if vocabulary < batch * (length + 1):
        raise SystemExit(
            "the made-up text repeats no word, so --vocabulary must be at least batch × (length + 1)"
        )
    text = np.random.default_rng(0).choice(vocabulary, (batch, length + 1), replace=False)
    with jax.set_mesh(mesh_of(jax.devices())):
        model, optimizer = jax.jit(lambda: build(vocabulary, dim))()  # Under jit, it is created sharded.
        tokens, targets = jax.device_put((text[:, :-1], text[:, 1:]), TOKENS)
        for number in range(1, 41):
            model, optimizer, loss = step(streamed, model, optimizer, tokens, targets)
            print(f"step {number}: loss {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["plan", "train"])
    for name, default in {"vocabulary": 256_000, "dim": 2048, "batch": 8, "length": 8192}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default:,}")
    sizes = vars(parser.parse_args())
    {"plan": plan, "train": train}[sizes.pop("task")](**sizes)
