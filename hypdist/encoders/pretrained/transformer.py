"""The network of the text models, for texts that are packed several to a row."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.encoders.pretrained.layers import Attention, Layer, Stack, in_parts, layer_norm, through
from hypdist.encoders.pretrained.modernbert import ModernLayer
from hypdist.encoders.pretrained.mpnet import RelativeBias
from hypdist.encoders.pretrained.tokens import Tokens
from hypdist.sharding.weights import gathered, shard_rows

Pooling = Literal["mean", "cls", "max"]


@dataclasses.dataclass(frozen=True)
class TextShape(Stack):
    """The sizes and settings of a text model.

    The defaults are BERT's. They must not change, as a stored run that lacks a field was trained with them.
    """

    vocabulary: int
    positions: int
    pooling: Pooling
    unpooled: int = 0
    """How many of a text's first tokens, those of its prompt, the pooling leaves out."""
    first_position: int | None = None
    """The row of the model's own table where the positions start. With None they are its last rows."""
    relative: bool = False
    """Whether attention has MPNet's bias."""
    rotary_bases: Sequence[float] = ()
    """For each layer of a ModernBERT."""
    windows: Sequence[int | None] = ()
    """For each layer of a ModernBERT, how far a token sees to either side."""


class Transformer(nnx.Module):
    """Its weights start at zero, for pretrained ones to take their place."""

    def __init__(self, shape: TextShape, rngs: nnx.Rngs) -> None:
        embed = functools.partial(nnx.Embed, embedding_init=nnx.initializers.zeros, rngs=rngs)
        modern = bool(shape.rotary_bases)
        self.pooling, self.unpooled = shape.pooling, shape.unpooled
        self.words = embed(shape.vocabulary, shape.width)
        self.positions = None if modern else embed(shape.positions, shape.width)
        self.norm = layer_norm(shape, rngs)
        self.relative_bias = RelativeBias(shape.heads) if shape.relative else None
        self.layers = nnx.List(_layer(shape, index, rngs) for index in range(shape.layers))
        self.last_norm = layer_norm(shape, rngs) if modern else None

    def __call__(
        self, tokens: Tokens, *, dtype: DTypeLike = jnp.float32, remat: bool = False, parts: int = 1
    ) -> Array:
        """Each text's pooled output. In several `parts`, the activations of only one exist at a time."""

        def states(*rows: Array) -> Array:
            ids, positions, owners = map(shard_rows, rows)
            mask = owners[:, None, :, None] == owners[:, None, None, :]
            # A text's tokens are adjacent, so their columns give their distances in any row.
            bias = self._bias(jnp.arange(ids.shape[1])[None])
            return self._states(ids, positions, Attention(mask, bias, positions), dtype, remat)

        x = in_parts(states, tuple(map(jnp.asarray, tokens[:3])), parts)[: tokens.ids.size]
        return shard_rows(self._pooled(x.astype(jnp.float32), tokens))

    def padded(self, ids: Array, mask: Array) -> Array:
        """The same for one text a row. Any sizes will do, symbolic ones too."""
        # Padding takes the position of the token before it. jax2onnx cannot convert the newest jnp.cumsum.
        positions = jnp.maximum(jax.lax.cumsum(mask.astype(jnp.int32), axis=1) - 1, 0)
        attention = Attention(mask[:, None, None, :], self._bias(positions), positions)
        x = self._states(ids, positions, attention, jnp.float32, remat=False)
        x = x.reshape(*ids.shape, x.shape[-1])
        pooled = (mask & self._is_pooled(positions))[..., None]
        if self.pooling == "max":
            return jnp.max(jnp.where(pooled, x, -1e30), axis=1)
        counts = jnp.sum(pooled.astype(x.dtype), axis=1)
        return jnp.sum(jnp.where(pooled, x, 0), axis=1) / jnp.maximum(counts, 1)

    def _bias(self, positions: Array) -> Array | None:
        return None if self.relative_bias is None else gathered(self.relative_bias)(positions)

    def _states(
        self, ids: Array, positions: Array, attention: Attention, dtype: DTypeLike, remat: bool
    ) -> Array:
        """The last layer's output, as (rows · length, width)."""
        x = shard_rows(self.words(ids))
        if self.positions is not None:
            x += gathered(self.positions)(positions)
        x = through(self.layers, gathered(self.norm)(x), attention, dtype, remat)
        return x if self.last_norm is None else gathered(self.last_norm)(x)

    def _is_pooled(self, positions: Array) -> Array:
        """Pooling by the first token is the mean of that one."""
        return positions == self.unpooled if self.pooling == "cls" else positions >= self.unpooled

    def _pooled(self, x: Array, tokens: Tokens) -> Array:
        owners = jnp.where(self._is_pooled(jnp.ravel(tokens.positions)), jnp.ravel(tokens.owners), -1)
        counts = jnp.asarray(tokens.lengths)[:, None] - self.unpooled
        if self.pooling == "max":
            return jnp.where(counts > 0, jax.ops.segment_max(x, owners, len(counts)), 0)
        sums = jax.ops.segment_sum(x, owners, len(counts))
        return sums if self.pooling == "cls" else sums / jnp.maximum(counts, 1)


def _layer(shape: TextShape, index: int, rngs: nnx.Rngs) -> Layer:
    if not shape.rotary_bases:
        return Layer(shape, rngs)
    base, window = shape.rotary_bases[index], shape.windows[index]
    return ModernLayer(shape, rngs, first=index == 0, base=base, window=window)
