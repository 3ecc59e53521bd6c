"""The network of ViT and DINOv2: the text models' layers, with each norm first, on an image's patches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.encoders.images.pictures import Pixels
from hypdist.encoders.pretrained.layers import Attention, Layer, Stack, in_parts, layer_norm, through
from hypdist.sharding.weights import gathered, shard_rows


@dataclasses.dataclass(frozen=True)
class VisionShape(Stack):
    """The sizes and settings of an image model."""

    patch: int
    """The side of a patch, in pixels."""
    scaled: bool
    """Whether each residual branch is multiplied by a learned vector, as in DINOv2's LayerScale."""
    mean: Sequence[float]
    deviation: Sequence[float]
    """With `mean`, what each colour is standardised by, for pixels from 0 to 1."""


class VisionLayer(Layer):
    def __init__(self, shape: VisionShape, rngs: nnx.Rngs) -> None:
        super().__init__(shape, rngs)
        self.first_scale, self.second_scale = (
            nnx.Param(jnp.ones(shape.width)) if shape.scaled else None for _ in range(2)
        )

    def __call__(self, x: Array, length: int, attention: Attention) -> Array:
        first, second = (1 if one is None else one[...] for one in (self.first_scale, self.second_scale))
        x += first * self.attend(self.first_norm(x), length, attention)
        return x + second * self.feed_forward(self.second_norm(x))


class VisionTransformer(nnx.Module):
    """Its weights start at zero, for pretrained ones to take their place."""

    def __init__(self, shape: VisionShape, size: int, rngs: nnx.Rngs) -> None:
        self.patch, self.mean, self.deviation = shape.patch, tuple(shape.mean), tuple(shape.deviation)
        self.patches = nnx.Linear(
            3 * shape.patch**2, shape.width, kernel_init=nnx.initializers.zeros, rngs=rngs
        )
        # The class token's embedding is added into the first position's, so it needs no parameter.
        self.positions = nnx.Param(jnp.zeros((1 + (size // shape.patch) ** 2, shape.width)))
        self.layers = nnx.List(VisionLayer(shape, rngs) for _ in range(shape.layers))
        self.norm = layer_norm(shape, rngs)

    def __call__(
        self, pixels: Pixels, *, dtype: DTypeLike = jnp.float32, remat: bool = False, parts: int = 1
    ) -> Array:
        """The output at each image's class token."""

        def first_states(values: Array) -> Array:
            grid = values.shape[1] // self.patch
            side = grid * self.patch  # The last pixels may fill no patch.
            x = (shard_rows(values)[:, :side, :side] / 255 - jnp.array(self.mean)) / jnp.array(self.deviation)
            x = x.reshape(x.shape[0], grid, self.patch, grid, self.patch, 3).transpose(0, 1, 3, 5, 2, 4)
            x = gathered(self.patches)(x.reshape(x.shape[0], grid * grid, -1))
            x = jnp.pad(x, [(0, 0), (1, 0), (0, 0)]) + gathered(self.positions[...])
            return (
                through(self.layers, x, Attention(), dtype, remat).reshape(x.shape)[:, 0].astype(jnp.float32)
            )

        x = in_parts(first_states, (jnp.asarray(pixels.values),), parts)[: pixels.values.shape[0]]
        return shard_rows(gathered(self.norm)(x))
