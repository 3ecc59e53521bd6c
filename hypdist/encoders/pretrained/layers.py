"""The transformer layer that all families share, and how a stack of them runs.

It has no dropout, so a text's output does not depend on the mesh, or on the texts beside it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.sharding.weights import gathered, shard_rows

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Stack:
    """The sizes and settings of a stack of transformer layers."""

    width: int
    inner: int
    """The hidden width of the feed-forward block."""
    layers: int
    heads: int
    activation: str
    epsilon: float
    """That of the layer norms."""
    unbiased: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    """Which of a layer's linear maps have no bias, by name. "norm" stands for all norms."""


class Attention(NamedTuple):
    """What a layer's attention needs besides its input. Any axis may be 1, to be broadcast."""

    mask: Array | None = None  # (rows, 1, queries, keys)
    bias: Array | None = None  # (rows, heads, queries, keys)
    positions: Array | None = None  # (rows, length)


class Layer(nnx.Module):
    """BERT's layer, with a norm after each residual.

    `mix` is attention's output projection, and `up` and `down` are the feed-forward block. With `gated`, `up`
    also gives the gates.
    """

    def __init__(self, shape: Stack, rngs: nnx.Rngs, gated: bool = False) -> None:
        def linear(name: str, inputs: int, outputs: int) -> nnx.Linear:
            biased = name not in shape.unbiased
            return nnx.Linear(inputs, outputs, use_bias=biased, kernel_init=nnx.initializers.zeros, rngs=rngs)

        self.heads, self.activation = shape.heads, shape.activation
        self.query_key_value = linear("query_key_value", shape.width, 3 * shape.width)
        self.mix = linear("mix", shape.width, shape.width)
        self.up = linear("up", shape.width, 2 * shape.inner if gated else shape.inner)
        self.down = linear("down", shape.inner, shape.width)
        self.first_norm = layer_norm(shape, rngs)
        self.second_norm = layer_norm(shape, rngs)

    def split_heads(self, x: Array, length: int) -> list[Array]:
        """From (rows · length, width) to queries, keys and values of (rows, length, heads, head width)."""
        parts = jnp.split(self.query_key_value(x), 3, axis=1)
        return [part.reshape(-1, length, self.heads, x.shape[1] // self.heads) for part in parts]

    def attend(self, x: Array, length: int, attention: Attention) -> Array:
        query, key, value = self.split_heads(x, length)
        mixed = jax.nn.dot_product_attention(query, key, value, bias=attention.bias, mask=attention.mask)
        return self.mix(mixed.reshape(x.shape))

    def feed_forward(self, x: Array) -> Array:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))

    def __call__(self, x: Array, length: int, attention: Attention) -> Array:
        x = self.first_norm(x + self.attend(x, length, attention))
        return self.second_norm(x + self.feed_forward(x))


def layer_norm(shape: Stack, rngs: nnx.Rngs) -> nnx.LayerNorm:
    biased = "norm" not in shape.unbiased
    return nnx.LayerNorm(
        shape.width, epsilon=shape.epsilon, use_bias=biased, use_fast_variance=False, rngs=rngs
    )


def through(layers: Iterable[Layer], x: Array, attention: Attention, dtype: DTypeLike, remat: bool) -> Array:
    """From (rows, length, width) to (rows · length, width). A layer's weights are gathered only to run it."""
    length = x.shape[1]

    def apply(layer: Layer, x: Array, attention: Attention) -> Array:
        layer = gathered(jax.tree.map(lambda weight: weight.astype(dtype), layer))
        return shard_rows(layer(x, length, attention))

    x = x.reshape(-1, x.shape[2]).astype(dtype)
    for layer in layers:
        x = (jax.checkpoint(apply) if remat else apply)(layer, x, attention)
    return x


def in_parts(function: Callable[..., Array], rows: tuple[Array, ...], parts: int) -> Array:
    """`function(*rows)`, in `parts` pieces, so that the activations of only one exist at a time.

    The rows are padded to a multiple of `parts`, and the caller must cut the padding off the result.
    """
    if parts == 1:
        return function(*rows)
    filled = (jnp.pad(one, [(0, -len(one) % parts)] + [(0, 0)] * (one.ndim - 1)) for one in rows)
    split = tuple(one.reshape(parts, -1, *one.shape[1:]) for one in filled)
    x = jax.lax.map(lambda part: jax.checkpoint(function)(*part), split)
    return x.reshape(-1, x.shape[-1])
