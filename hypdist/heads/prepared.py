"""Precomputing a head's W, scale and offset, for serving many queries with fixed weights."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.heads.base import Head, planes_in
from hypdist.kernels.blocks import Rows
from hypdist.kernels.tile import Planes
from hypdist.manifolds.unit import Points


def all_planes(head: Head, c: ArrayLike) -> Planes:
    """Computes W, scale and offset for every row of the head's table, padding included, in float32."""
    table = head.table()
    rows = {name: jnp.moveaxis(table[name], dim, 0) for name, dim in head.class_dims.items()}
    return planes_in(head, rows, jnp.asarray(c, jnp.float32))


class PreparedHead(Head):
    """A head that gives the logits of `source` from stored `planes`, without recomputing them."""

    class_dims: ClassVar[dict[str, int]] = dict.fromkeys(Planes._fields, 0)

    def __init__(self, source: Head, planes: Planes) -> None:
        time_entries = source.in_dim - source.dim
        super().__init__(
            source.in_dim, source.num_classes, time_entries=time_entries, class_axis=source.class_axis
        )
        self.source, self.link = source, source.link
        for name, values in planes._asdict().items():
            setattr(self, name, nnx.Param(values))

    def planes(self, rows: Rows, c: Array) -> Planes:
        return Planes(**rows)

    def points(self, x: Array, c: Array) -> Points:
        return self.source.points(x, c)

    def compute_dtype(self, x: Array) -> DTypeLike:
        return self.source.compute_dtype(x)

    def resolve_curvature(self, c: ArrayLike | None) -> ArrayLike:
        return self.source.resolve_curvature(c)
