"""The network of BERT, DistilBERT, RoBERTa and XLM-R, for texts that are packed several to a row.

It has no dropout, so a text's output does not depend on the mesh, or on the texts beside it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.encoders.pretrained.tokens import Tokens
from hypdist.sharding.weights import gathered, shard_rows

Pooling = Literal["mean", "cls", "max"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True)
class Stack:
    width: int
    inner: int
    layers: int
    heads: int
    activation: str
    epsilon: float


@dataclasses.dataclass(frozen=True)
class TextShape(Stack):
    vocabulary: int
    positions: int
    pooling: Pooling


class Layer(nnx.Module):
    def __init__(self, shape: Stack, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.heads, self.activation = shape.heads, shape.activation
        self.query_key_value = linear(shape.width, 3 * shape.width)
        self.mix = linear(shape.width, shape.width)
        self.up, self.down = linear(shape.width, shape.inner), linear(shape.inner, shape.width)
        self.first_norm, self.second_norm = layer_norm(shape, rngs), layer_norm(shape, rngs)

    def attend(self, x: Array, length: int, mask: Array | None) -> Array:
        """x is (rows · length, width), and mask (rows, 1, length, length)."""
        parts = jnp.split(self.query_key_value(x), 3, axis=1)
        query, key, value = (part.reshape(-1, length, self.heads, x.shape[1] // self.heads) for part in parts)
        return self.mix(jax.nn.dot_product_attention(query, key, value, mask=mask).reshape(x.shape))

    def feed_forward(self, x: Array) -> Array:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))

    def __call__(self, x: Array, length: int, mask: Array | None) -> Array:
        x = self.first_norm(x + self.attend(x, length, mask))
        return self.second_norm(x + self.feed_forward(x))


def layer_norm(shape: Stack, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(shape.width, epsilon=shape.epsilon, use_fast_variance=False, rngs=rngs)


def through(layers: Iterable[Layer], x: Array, mask: Array | None, dtype: DTypeLike, remat: bool) -> Array:
    """From (rows, length, width) to (rows · length, width). A layer's weights are gathered only to run it."""
    length = x.shape[1]

    def apply(layer: Layer, x: Array, mask: Array | None) -> Array:
        return shard_rows(gathered(jax.tree.map(lambda weight: weight.astype(dtype), layer))(x, length, mask))

    x = x.reshape(-1, x.shape[2]).astype(dtype)
    for layer in layers:
        x = (jax.checkpoint(apply) if remat else apply)(layer, x, mask)
    return x


def in_parts(function: Callable[..., Array], rows: tuple[Array, ...], parts: int) -> Array:
    """`function(*rows)`, and then some padding, with the activations of one part at a time."""
    if parts == 1:
        return function(*rows)
    filled = (jnp.pad(one, [(0, -len(one) % parts)] + [(0, 0)] * (one.ndim - 1)) for one in rows)
    split = tuple(one.reshape(parts, -1, *one.shape[1:]) for one in filled)
    x = jax.lax.map(lambda part: jax.checkpoint(function)(*part), split)
    return x.reshape(-1, x.shape[-1])


class Transformer(nnx.Module):
    """Its weights start at zero, for pretrained ones to take their place."""

    def __init__(self, shape: TextShape, rngs: nnx.Rngs) -> None:
        embed = functools.partial(nnx.Embed, embedding_init=nnx.initializers.zeros, rngs=rngs)
        self.pooling = shape.pooling
        self.words, self.positions = embed(shape.vocabulary, shape.width), embed(shape.positions, shape.width)
        self.norm = layer_norm(shape, rngs)
        self.layers = nnx.List(Layer(shape, rngs) for _ in range(shape.layers))

    def __call__(
        self, tokens: Tokens, *, dtype: DTypeLike = jnp.float32, remat: bool = False, parts: int = 1
    ) -> Array:
        """Each text's pooled output. In several `parts`, the activations of only one exist at a time."""

        def states(*rows: Array) -> Array:
            ids, positions, owners = map(shard_rows, rows)
            x = gathered(self.norm)(shard_rows(self.words(ids)) + gathered(self.positions)(positions))
            return through(self.layers, x, owners[:, None, :, None] == owners[:, None, None, :], dtype, remat)

        x = in_parts(states, tuple(map(jnp.asarray, tokens[:3])), parts)[: tokens.ids.size]
        return shard_rows(self._pooled(x.astype(jnp.float32), tokens))

    def padded(self, ids: Array, mask: Array) -> Array:
        """The same for one text a row, whose tokens come first. Any sizes will do, symbolic ones too."""
        x = self.norm(self.words(ids) + self.positions(jnp.cumsum(mask.astype(jnp.int32), axis=1) - mask))
        x, real = (
            through(self.layers, x, mask[:, None, None, :], x.dtype, False).reshape(x.shape),
            mask[..., None],
        )
        if self.pooling == "max":
            return jnp.max(jnp.where(real, x, -1e30), axis=1)
        if self.pooling == "cls":
            return x[:, 0]
        return jnp.sum(jnp.where(real, x, 0), axis=1) / jnp.maximum(jnp.sum(real.astype(x.dtype), axis=1), 1)

    def _pooled(self, x: Array, tokens: Tokens) -> Array:
        owners, lengths = jnp.ravel(tokens.owners), jnp.asarray(tokens.lengths)[:, None]
        if self.pooling == "max":
            return jnp.where(lengths > 0, jax.ops.segment_max(x, owners, len(lengths)), 0)
        if self.pooling == "cls":
            return jax.ops.segment_sum(
                x, jnp.where(jnp.ravel(tokens.positions) == 0, owners, -1), len(lengths)
            )
        return jax.ops.segment_sum(x, owners, len(lengths)) / jnp.maximum(lengths, 1)
