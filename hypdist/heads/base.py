"""What all heads share: a sharded, padded table of classes, and one form for their logits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError
from hypdist.heads.tables import Draw, class_spec, draw_table
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Link
from hypdist.kernels.tile import Formula, Planes
from hypdist.manifolds.unit import Points
from hypdist.manifolds.vectors import as_curvature
from hypdist.sharding.layout import Axes, Layout, axis_names, mesh_of, spec_of


class Head(nnx.Module):
    """A classifier whose logits are scale[k] · link(X · W[k]) + offset[k].

    A subclass creates its parameters with `class_param`, and supplies `link`, `points` (input to X),
    `planes` (parameters to W, scale and offset) and `from_activations`. Sharding, the losses and
    every kernel then work for it.

    The class axis of each parameter is split over the mesh axes `class_axis`, and padded with zeros
    to fit them. Padding shows in no result; `get_weights` and `set_weights` leave it out.
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0, "bias": 0}
    """The class-indexed parameters, each with the position of its class axis."""

    link: Link
    kernel: nnx.Param

    def __init__(self, in_dim: int, out_dim: int, *, time_entries: int = 0, class_axis: Axes) -> None:
        if not time_entries < in_dim:
            raise UsageError(f"in_dim must be at least {time_entries + 1}, not {in_dim}")
        if not 0 < out_dim < 2**31 - 2**20:
            raise UsageError(f"the class count must be positive and fit in int32, not {out_dim}")
        self.in_dim = self.in_features = int(in_dim)
        self.out_dim = self.num_classes = int(out_dim)
        self.dim = self.in_dim - time_entries
        self.class_axis = class_axis if isinstance(class_axis, str | None) else axis_names(class_axis)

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

    def class_param(
        self,
        name: str,
        draw: Draw,
        entry: tuple[int, ...],
        rngs: nnx.Rngs,
        dtype: DTypeLike,
        variable: Callable[..., nnx.Param] = nnx.Param,
    ) -> nnx.Param:
        """A sharded, annotated parameter with an array of shape `entry` for each class."""
        dim = self.class_dims[name]
        shape = (*entry[:dim], self.num_classes, *entry[dim:])
        value = draw_table(rngs.params(), draw, shape, dim, self.class_axis, dtype)
        if jax.sharding.get_abstract_mesh().empty:  # nnx refuses an annotation where there is no mesh.
            return variable(value)
        return variable(value, out_sharding=class_spec(self.class_axis, dim, len(shape)))

    def table(self) -> Rows:
        """The class-indexed parameters as they are stored: sharded and padded."""
        return {name: getattr(self, name)[...] for name in self.class_dims}

    @property
    def padded_classes(self) -> int:
        return self.kernel.shape[self.class_dims["kernel"]]

    def layout(self, batch_axes: Axes = None) -> Layout:
        layout = Layout.on(mesh_of(self.kernel[...]), self.class_axis, batch_axes)
        if self.padded_classes % layout.class_shards:
            raise UsageError(
                f"this head's {self.padded_classes} rows do not split over {layout.class_shards} shards; "
                "build a head under this mesh and move the weights with get_weights and set_weights"
            )
        return layout

    def _shape(self, name: str) -> tuple[int, ...]:
        shape, dim = getattr(self, name).shape, self.class_dims[name]
        return (*shape[:dim], self.num_classes, *shape[dim + 1 :])

    def get_weights(self) -> dict[str, np.ndarray]:
        """The class-indexed parameters on the host, unpadded, in hyperbolix's names and shapes."""
        weights = {}
        for name, value in self.table().items():
            whole = (
                value if value.is_fully_addressable else multihost_utils.process_allgather(value, tiled=True)
            )
            weights[name] = np.array(np.asarray(whole)[tuple(map(slice, self._shape(name)))])
        return weights

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Takes what `get_weights` gives, from a head on any mesh or from hyperbolix."""
        shapes = {name: np.shape(value) for name, value in weights.items()}
        expected = {name: self._shape(name) for name in self.class_dims}
        if shapes != expected:
            raise UsageError(f"{type(self).__name__} needs weights of shapes {expected}, not {shapes}")
        for name, old in self.table().items():
            padded = np.zeros(old.shape, old.dtype)
            padded[tuple(map(slice, expected[name]))] = weights[name]
            getattr(self, name).set_value(jax.device_put(padded, old.sharding if old.committed else None))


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
