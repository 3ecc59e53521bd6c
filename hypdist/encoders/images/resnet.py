"""A small residual network, to train on images from scratch."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.encoders.images.pictures import Pixels
from hypdist.manifolds.vectors import norm
from hypdist.sharding import weights


class Norm(nnx.Module):
    """Batch normalisation by the whole batch's real rows, so that it is the same on any mesh.

    An epoch's last batch may have very few, and then moves the running statistics less.
    """

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.mean, self.variance = nnx.BatchStat(jnp.zeros(width)), nnx.BatchStat(jnp.ones(width))
        self.use_running_average = False

    def __call__(self, x: Array, real: Array) -> Array:
        wide, mean, variance = x.astype(jnp.float32), self.mean[...], self.variance[...]
        if not self.use_running_average:
            rows = wide.reshape(len(x), -1, x.shape[-1])
            shares = real[:, None] / (jnp.maximum(real.sum(), 1) * rows.shape[1])
            mean, square = (jnp.sum(shares * one.sum(axis=1), axis=0) for one in (rows, rows * rows))
            variance = jnp.maximum(square - mean * mean, 0)
            step_size = 0.1 * jnp.minimum(real.sum() / 32, 1)
            self.mean[...] += step_size * (mean - self.mean[...])
            self.variance[...] += step_size * (variance - self.variance[...])
            # A part of a batch may be all padding, which the layers would magnify until it overflows.
            variance = jnp.where(real.any(), variance, 1)
        factor = self.scale[...] * jax.lax.rsqrt(variance + 1e-5)
        return (wide * factor + (self.bias[...] - mean * factor)).astype(x.dtype)


class Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int, rngs: nnx.Rngs) -> None:
        self.filters = nnx.Conv(inputs, outputs, (side, side), stride, use_bias=False, rngs=rngs)
        self.norm = Norm(outputs)

    def __call__(self, x: Array, real: Array) -> Array:
        return self.norm(weights.shard_rows(weights.gathered(self.filters)(x)), real)


class Stage(nnx.Module):
    """It halves the image's side, and adds a residual of two convolutions."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.down = Convolution(inputs, width, 2, 2, rngs)
        self.first, self.second = (Convolution(width, width, 3, 1, rngs) for _ in range(2))

    def __call__(self, x: Array, real: Array) -> Array:
        x = jax.nn.relu(self.down(x, real))
        return jax.nn.relu(x + self.second(jax.nn.relu(self.first(x, real)), real))


class ResNet(nnx.Module):
    """A residual network whose output has length 1.

    The last feature map is flattened and not pooled, since the position of a detail helps to tell classes
    such as faces apart.
    """

    radius = 1.0

    def __init__(self, size: int, dim: int, rngs: nnx.Rngs) -> None:
        self.stem = Convolution(3, 32, 5, 2, rngs)
        size, widths = -(-size // 2), [32]
        # At least one stage. Each halves the side, rounding up, until that is 7 or less.
        while size > 7 or len(widths) == 1:
            size = -(-size // 2)
            widths.append(min(2 * widths[-1], 512))
        self.stages = nnx.List(Stage(*pair, rngs) for pair in itertools.pairwise(widths))
        self.projection = nnx.Linear(size * size * widths[-1], dim, use_bias=False, rngs=rngs)
        self.norm = Norm(dim)
        weights.annotate(self)

    def __call__(self, pixels: Pixels) -> Array:
        x, real = (
            jnp.asarray(pixels.values, self.projection.kernel.dtype) / 127.5 - 1,
            jnp.asarray(pixels.real),
        )
        x = jax.nn.relu(self.stem(x, real))
        for stage in self.stages:
            x = stage(x, real)
        h = self.norm(weights.gathered(self.projection)(x.reshape(x.shape[0], -1)), real)
        return h / norm(h)
