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
from hypdist.sharding.arrays import RowAxis
from hypdist.sharding.layout import Axes, Layout, axis_names, spec_of
from hypdist.sharding.table import ShardedTable


class Head(ShardedTable):
    """The base class of all heads: a classifier whose logits are scale[k] · link(X · W[k]) + offset[k].

    X is the input as a point (time, space) of the unit hyperboloid, the one of curvature −1. A Euclidean head
    uses (0, x) instead. W[k] is made from the parameters of class k. X · W[k] is the plain dot product, so W
    carries any Minkowski sign. The link is an elementwise function, such as asinh.

    Parameters are split by class over the mesh that is set when the head is built, and padded to fit it.
    The logits are computed in the "compute type", which may differ from the type of the parameters. It is
    the manifold's `dtype` for a head that takes a manifold, and otherwise the input's, float32 at least.

    To add a head, list its parameters in `class_dims`, each with the position of its class axis, and create
    them with `class_param`. Then supply `link`, `points` (input to X), `planes` (parameters to W, scale and
    offset) and `from_activations` (for `lift`). Sharding, the losses and every kernel then work for it.

    Args:
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        time_entries: How many leading input coordinates are not spatial: 1 on the hyperboloid, else 0.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        num_classes: The same as `out_dim`.
        dim: `in_dim` − `time_entries`, the width of the activations that `lift` takes.

    Example:
        >>> from flax import nnx
        >>> from hypdist.heads import Head, HypRegressionHyperboloid
        >>> from hypdist.manifolds import Hyperboloid
        >>> head = HypRegressionHyperboloid(Hyperboloid(), 5, 10, rngs=nnx.Rngs(0))
        >>> isinstance(head, Head), head.in_dim, head.dim, head.num_classes
        (True, 5, 4, 10)
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0, "bias": 0}

    link: Link
    kernel: nnx.Param

    def __init__(self, in_dim: int, out_dim: int, *, time_entries: int = 0, class_axis: Axes) -> None:
        if not time_entries < in_dim:
            raise UsageError(f"in_dim must be at least {time_entries + 1}, not {in_dim}")
        super().__init__(out_dim, class_axis)
        self.in_dim = int(in_dim)
        self.in_features = self.in_dim  # The constructor of `FGGLorentzMLR` calls it by this name.
        self.out_dim = self.num_classes
        self.dim = self.in_dim - time_entries

    def points(self, x: Array, c: Array) -> Points:
        """Maps input x (batch, in_dim) to X, its points on the unit hyperboloid, in the compute type."""
        raise NotImplementedError

    def planes(self, rows: Rows, c: Array) -> Planes:
        """Maps the parameters of some classes to their W, scale and offset, which together are `Planes`.

        `rows` has an array for each name in `class_dims`. Each has the class axis first and the dtype of c,
        and so must the results.
        """
        raise NotImplementedError

    def from_activations(self, v: Array, c: Array) -> Array:
        """The input that lies at distance |v| from the origin, in the direction of v (..., dim)."""
        raise NotImplementedError

    def compute_dtype(self, x: Array) -> DTypeLike:
        """The type that the logits of input x are computed in."""
        return jnp.promote_types(x.dtype, jnp.float32)

    def resolve_curvature(self, c: ArrayLike | None) -> ArrayLike:
        """Returns the c to compute with: the caller's, or the head's default if that is None."""
        return 1.0 if c is None else c

    def __call__(self, x: ArrayLike, c: ArrayLike | None = None) -> Array:
        """Computes the logits of all classes. For a large head use `cross_entropy` and `top_k` instead.

        Args:
            x: The input, (..., in_dim); see `lift`.
            c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.

        Returns:
            The logits, (..., num_classes), in the compute type.

        Raises:
            ValueError: If x has the wrong width, or c is not positive or differs from the head's own.

        Example:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from hypdist.heads import LinearHead
            >>> head = LinearHead(4, 10, rngs=nnx.Rngs(0))
            >>> head(jnp.ones((2, 4))).shape
            (2, 10)
        """
        x, c = self.checked_input(x, c)
        return _dense_logits(self, x, c, self.layout())

    def checked_input(self, x: ArrayLike, c: ArrayLike | None) -> tuple[Array, Array]:
        """Checks x's width and that c is positive. Returns both as arrays, c in the compute type."""
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.in_dim,):
            raise UsageError(
                f"{type(self).__name__} takes input of shape (..., {self.in_dim}), not {x.shape}; "
                f"hypdist.lift makes it from activations of width {self.dim}"
            )
        return x, as_curvature(self.resolve_curvature(c), self.compute_dtype(x))

    def take(self, ids: Array) -> Self:
        """Makes a smaller head of some classes. Gradients flow through it to this head.

        Args:
            ids: Class ids, (count,). The id −1 gives zero parameters, and any other id out of range NaN.

        Returns:
            A head of the same kind, whose class i is this head's class `ids[i]`.

        Example:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from hypdist.heads import LinearHead
            >>> head = LinearHead(4, 10, rngs=nnx.Rngs(0))
            >>> head.take(jnp.array([7, 2, 5]))(jnp.ones((2, 4))).shape
            (2, 3)
        """
        part = jax.tree.map(lambda leaf: leaf, self)  # New variables that share the arrays.
        for name, rows in self.rows(ids).items():
            parameter = getattr(part, name)
            parameter.set_value(rows)
            parameter.set_metadata(rows=RowAxis(self.class_dims[name], len(ids)))
        part.out_dim = part.num_classes = len(ids)
        # Inside `touched_rows`, this head holds only the rows listed in `touched`. The new one lacks none.
        part.touched = None
        return part


def planes_in(head: Head, rows: Rows, c: Array) -> Planes:
    """Calls `head.planes` with the parameters cast to the type of c."""
    return head.planes({name: value.astype(c.dtype) for name, value in rows.items()}, c)


@functools.partial(jax.jit, static_argnames="layout")
def _dense_logits(head: Head, x: Array, c: Array, layout: Layout) -> Array:
    """Computes the logits of all classes as one array, with the formula that the kernels apply to a tile."""

    def logits(table: Rows, x: Array, c: Array) -> Array:
        formula = Formula(head.link)
        points = head.points(x.reshape(-1, head.in_dim), c)
        # `queries` requires labels, but only the losses read them.
        unused_labels = jnp.zeros(len(points.time), jnp.int32)
        queries = formula.queries(points, unused_labels)
        rows = {name: jnp.moveaxis(table[name], dim, 0) for name, dim in head.class_dims.items()}
        planes = planes_in(head, rows, c)
        products = formula.argument(queries, planes)  # X · W, (batch, padded classes)
        # The log and acosh links raise a product to `floor` if it is below that, where it is rounding error.
        linked = head.link.apply(products, queries.floor[:, None])
        padded = planes.scale * linked + planes.offset
        return padded[:, : head.num_classes].reshape(*x.shape[:-1], head.num_classes)

    # An Explicit mesh axis must divide the array axis that it splits, and can split only one axis of an
    # array. So the result is split by class only if there is no padding and the batch uses other mesh axes.
    batch_spec = spec_of(x)[:-1]
    batch_axes = {name for axes in batch_spec for name in axis_names(axes)}
    can_split = head.num_classes == head.padded_classes and batch_axes.isdisjoint(layout.class_axes)
    class_axes = layout.class_axes if can_split else ()
    return layout.run(logits, head.table(), x, c, out_spec=(*batch_spec, class_axes or None))
