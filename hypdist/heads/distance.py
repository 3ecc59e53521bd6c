"""The head whose classes are points."""

from __future__ import annotations

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import require_positive
from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import HyperbolicHead, InputSpace, tangent_at_origin
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Acosh
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.parameters import Curvature, LearnableCurvature, follow
from hypdist.manifolds.unit import Points
from hypdist.parts import Statistics
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class DistanceHead(HyperbolicHead):
    """A head whose classes are points: logit = −dist(x, p), where p is the class's row of `prototypes`.

    Train it with one of the Riemannian optimizers, which keep the prototypes on the manifold.

    Args:
        manifold_module: A `Poincare`, `Hyperboloid` or `ProperVelocity`. Its `dtype` is the compute type.
        in_dim: The width of the input, which on the hyperboloid includes the time coordinate.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin.
        curvature: The c of the space that holds the prototypes, and so of every call: a number, a
            `LearnableCurvature`, or a lambda that returns the value of one.
        init_scale: The standard deviation of the prototypes' initial spatial coordinates.
        param_dtype: The type that the prototypes are stored in. A narrower type than float32 is widened.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        prototypes: A `ManifoldParam` with each class's point, (out_dim, in_dim).

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from hypdist.heads import DistanceHead
        >>> from hypdist.manifolds import Poincare
        >>> head = DistanceHead(Poincare(), 2, 2, rngs=nnx.Rngs(0))
        >>> head.set_weights({"prototypes": np.array([[0.5, 0.0], [0.0, 0.8]])})
        >>> print(np.asarray(head(np.zeros(2))).round(2))  # From the origin, the distance is 2 artanh |p|.
        [-1.1 -2.2]
    """

    class_dims: ClassVar[dict[str, int]] = {"prototypes": 0}
    link = Acosh()

    def __init__(
        self,
        manifold_module: Hyperbolic,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        input_space: InputSpace = "manifold",
        curvature: Curvature = 1.0,
        init_scale: float = 0.01,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        require_positive(init_scale=init_scale)
        self.curvature = follow(curvature)
        self.init_scale = init_scale
        super().__init__(
            manifold_module,
            in_dim,
            out_dim,
            rngs=rngs,
            input_space=input_space,
            param_dtype=param_dtype,
            class_axis=class_axis,
        )

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.prototypes = self.point_param("prototypes", Initializer("normal", self.init_scale), rngs, dtype)
        c = self.resolve_curvature(None)
        self.prototypes.set_value(_projected(self.manifold, self.prototypes[...], c))

    def points(self, x: Array, c: Array) -> Points:
        if self.input_space != "tangent":
            # On the hyperboloid, `proj` recomputes the time coordinate from the spatial ones. So the logits
            # do not depend on the given one, and agree with `Hyperboloid.dist`, which does not read it.
            x = self.manifold.proj(x, c)
        return super().points(x, c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # W = (P₀, −P_s) for the prototype P on the unit hyperboloid, so that X · W = cosh(√c · dist).
        point = self.manifold.to_unit(self.manifold.proj(rows["prototypes"], c), c)
        time = point.time[:, 0]
        return Planes(
            time=time,
            space=-point.space,
            scale=jnp.full_like(time, -1) / jnp.sqrt(c),
            offset=jnp.zeros_like(time),
        )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _projected(manifold: Hyperbolic, drawn: Array, c: Array) -> Array:
    """Projects the drawn rows onto the manifold. The rows of zeros that are padding stay zeros."""
    return jnp.where(drawn.any(axis=1, keepdims=True), manifold.proj(drawn, c), 0).astype(drawn.dtype)


class DistanceSpec(HyperbolicSpec):
    module = DistanceHead
    # For a class near the input, the large terms of X · W nearly cancel, and bfloat16 would lose the rest.
    fast_precision = "bfloat16x3"
    has_points = True

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return DistanceHead(
            Hyperboloid(),
            self.dim + 1,
            classes,
            rngs=rngs,
            input_space="tangent",
            curvature=curvature,
            init_scale=0.01 * self.init_scale,
        )

    def logit_gap(self, radius: float) -> float:
        # The distance between two points at this radius and a right angle apart, by hyperbolic Pythagoras.
        return self.unit_length * math.acosh(math.cosh(radius / self.unit_length) ** 2)

    def row_length(self, radius: float) -> float:
        return radius

    def vectors(self, head: Head, rows: Rows, c: ArrayLike) -> Array:
        assert isinstance(head, DistanceHead)
        tangents = head.manifold.logmap_0(head.manifold.proj(rows["prototypes"], c), c)
        return tangents[:, 1:]  # `construct` uses the hyperboloid, whose first coordinate is time.

    def rows_of_vectors(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        assert isinstance(head, DistanceHead)
        return {"prototypes": head.manifold.expmap_0(tangent_at_origin(head.manifold, vectors), c)}

    def unused(self, data: Statistics) -> dict[str, str]:
        return {"table_dtype": "the distance head's rows are points, which stay float32"}
