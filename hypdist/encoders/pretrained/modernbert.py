"""ModernBERT's layer: norms first, rotary positions, attention within a window, and a gated feed-forward."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.encoders.pretrained.layers import ACTIVATIONS, Attention, Layer, Stack


class ModernLayer(Layer):
    """A token attends to those at most `window` away, or with None to its whole text."""

    def __init__(self, shape: Stack, rngs: nnx.Rngs, *, first: bool, base: float, window: int | None) -> None:
        super().__init__(shape, rngs, gated=True)
        self.first, self.base, self.window = first, base, window
        if first:  # Its input has just been through the embeddings' norm.
            del self.first_norm

    def attend(self, x: Array, length: int, attention: Attention) -> Array:
        mask, positions = attention.mask, attention.positions
        assert mask is not None and positions is not None
        if self.window is not None:
            distances = jnp.abs(positions[:, None, :, None] - positions[:, None, None, :])
            mask = mask & (distances <= self.window)
        query, key, value = self.split_heads(x, length)
        query, key = _rotated(query, positions, self.base), _rotated(key, positions, self.base)
        return self.mix(jax.nn.dot_product_attention(query, key, value, mask=mask).reshape(x.shape))

    def feed_forward(self, x: Array) -> Array:
        values, gates = jnp.split(self.up(x), 2, axis=1)
        return self.down(ACTIVATIONS[self.activation](values) * gates)

    def __call__(self, x: Array, length: int, attention: Attention) -> Array:
        x += self.attend(x if self.first else self.first_norm(x), length, attention)
        return x + self.feed_forward(self.second_norm(x))


def _rotated(x: Array, positions: Array, base: float) -> Array:
    """Turns each head's coordinates i and i + half by the angle position / base^(i / half), in float32."""
    half = x.shape[-1] // 2
    frequencies = 1 / np.float32(base ** (np.arange(half) / half))
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    left, right = jnp.split(x, 2, axis=3)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], axis=3).astype(x.dtype)
