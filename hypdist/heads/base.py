"""What all heads share: a sharded, padded table of classes, and one form for their logits."""

from __future__ import annotations

import functools
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Link
from hypdist.kernels.tile import Formula, Planes
from hypdist.manifolds.unit import Points
from hypdist.manifolds.vectors import as_curvature
from hypdist.sharding.layout import Axes, Layout, axis_names, spec_of
from hypdist.sharding.table import ShardedTable


class Head(ShardedTable):
    """A classifier whose logits are scale[k] · link(X · W[k]) + offset[k].

    A subclass creates its parameters with `class_param`, and supplies `link`, `points` (input to X),
    `planes` (parameters to W, scale and offset) and `from_activations`. Sharding, the losses and
    every kernel then work for it.
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0, "bias": 0}

    link: Link
    kernel: nnx.Param

    def __init__(self, in_dim: int, out_dim: int, *, time_entries: int = 0, class_axis: Axes) -> None:
        if not time_entries < in_dim:
            raise UsageError(f"in_dim must be at least {time_entries + 1}, not {in_dim}")
        super().__init__(out_dim, class_axis)
        self.in_dim = self.in_features = int(in_dim)
        self.out_dim = self.num_classes
        self.dim = self.in_dim - time_entries

    def points(self, x: Array, c: Array) -> Points:
        """X, for input x (batch, in_dim). Its type is the compute type."""
        raise NotImplementedError

    def planes(self, rows: Rows, c: Array) -> Planes:
        """W, scale and offset of the classes whose parameters are `rows`: classes first, in the type of c."""
        raise NotImplementedError

    def from_activations(self, v: Array, c: Array) -> Array:
        """The input that lies at distance |v| from the origin, in the direction of v (..., dim)."""
        raise NotImplementedError

    def compute_dtype(self, x: Array) -> DTypeLike:
        return jnp.promote_types(x.dtype, jnp.float32)

    def resolve_curvature(self, c: ArrayLike | None) -> ArrayLike:
        """The c to compute with, given the caller's."""
        return 1.0 if c is None else c

    def __call__(self, x: ArrayLike, c: ArrayLike | None = None) -> Array:
        """Dense logits (..., classes) for x (..., in_dim). `cross_entropy` and `top_k` avoid them."""
        x, c = self.checked_input(x, c)
        return _dense_logits(self, x, c, self.layout())

    def checked_input(self, x: ArrayLike, c: ArrayLike | None) -> tuple[Array, Array]:
        """x, of the right width, and c, positive and in the compute type."""
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.in_dim,):
            raise UsageError(
                f"{type(self).__name__} takes input of shape (..., {self.in_dim}), not {x.shape}; "
                f"hypdist.lift makes it from activations of width {self.dim}"
            )
        return x, as_curvature(self.resolve_curvature(c), self.compute_dtype(x))

    def take(self, ids: Array) -> Self:
        """A head of the classes `ids` (count,) alone, through which gradients reach this one."""
        part = jax.tree.map(lambda leaf: leaf, self)
        for name, rows in self.rows(ids).items():
            getattr(part, name).set_value(rows)
        part.out_dim = part.num_classes = len(ids)
        part.touched = None
        return part


def planes_in(head: Head, rows: Rows, c: Array) -> Planes:
    """`head.planes`, computed in the type of c."""
    return head.planes({name: value.astype(c.dtype) for name, value in rows.items()}, c)


@functools.partial(jax.jit, static_argnames="layout")
def _dense_logits(head: Head, x: Array, c: Array, layout: Layout) -> Array:
    def logits(table: Rows, x: Array, c: Array) -> Array:
        formula = Formula(head.link)
        points = head.points(x.reshape(-1, head.in_dim), c)
        queries = formula.queries(points, jnp.zeros(len(points.time), jnp.int32))
        planes = planes_in(
            head, {name: jnp.moveaxis(table[name], dim, 0) for name, dim in head.class_dims.items()}, c
        )
        value = head.link.apply(formula.argument(queries, planes), queries.floor[:, None])
        return (planes.scale * value + planes.offset)[:, : head.num_classes].reshape(
            *x.shape[:-1], head.num_classes
        )

    # An Explicit axis cannot split an uneven count, nor two axes of one array.
    leading = spec_of(x)[:-1]
    taken = {name for axes in leading for name in axis_names(axes)}
    split = head.num_classes == head.padded_classes and taken.isdisjoint(layout.class_axes)
    return layout.run(logits, head.table(), x, c, out_spec=(*leading, (split and layout.class_axes) or None))
