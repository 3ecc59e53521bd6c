"""Creating a parameter that has an entry for each class, already padded and sharded."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hypdist.sharding.layout import Axes, Layout, round_up


class Initializer(NamedTuple):
    """A distribution of initial values.

    `size` is its scale: the normal's standard deviation, the uniform's bound (±size), or the constant.
    """

    kind: Literal["normal", "uniform", "constant"]
    size: float


def class_spec(class_axis: Axes, class_dim: int, ndim: int) -> tuple[Axes, ...]:
    """The partition spec of an array with `ndim` axes, whose axis `class_dim` is split over `class_axis`."""
    return tuple(class_axis if dim == class_dim else None for dim in range(ndim))


def draw_table(
    key: Array, draw: Initializer, shape: tuple[int, ...], class_dim: int, class_axis: Axes, dtype: DTypeLike
) -> Array:
    """Draws an array of `shape`, its class axis padded with zeros to fit the mesh.

    Each device draws only its own part.
    """
    layout = Layout.on(jax.sharding.get_abstract_mesh(), class_axis)
    return _draw_table(key, draw.size, draw.kind, shape, class_dim, class_axis, jnp.dtype(dtype), layout)


@functools.partial(jax.jit, static_argnums=range(2, 8))
def _draw_table(
    key: Array,
    scale: float,
    kind: str,
    shape: tuple[int, ...],
    class_dim: int,
    class_axis: Axes,
    dtype: DTypeLike,
    layout: Layout,
) -> Array:
    classes = shape[class_dim]
    spec = class_spec(class_axis, class_dim, len(shape))
    # The class axis leads while drawing, so that a class gets the same values however much padding follows.
    padded = (round_up(classes, layout.class_shards), *shape[:class_dim], *shape[class_dim + 1 :])

    def create(key: Array, scale: Array) -> Array:
        if kind == "constant":
            rows = jnp.ones(padded, dtype)
        elif kind == "normal":
            rows = jax.random.normal(key, padded, dtype)
        else:
            rows = jax.random.uniform(key, padded, dtype, minval=-1)
        is_class = lax.broadcasted_iota(jnp.int32, padded, 0) < classes  # False in the padding.
        rows = jnp.where(is_class, scale * rows, 0).astype(dtype)
        value = jnp.moveaxis(rows, 0, class_dim)
        return value if layout.mesh.empty else lax.with_sharding_constraint(value, P(*spec))

    return layout.run(create, key, scale, out_spec=spec)
