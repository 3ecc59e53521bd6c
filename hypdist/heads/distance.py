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
from hypdist.heads.hyperbolic import HyperbolicHead, InputSpace, Shared, tangent_at_origin
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Acosh
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.parameters import Curvature, LearnableCurvature, follow
from hypdist.manifolds.unit import Points
from hypdist.parts import Statistics
from hypdist.sharding.draws import Draw
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class DistanceHead(HyperbolicHead):
    """logit = −dist(x, p), for a row p of `prototypes` (classes, in_dim), on any of the three manifolds.

    `prototypes` is a `ManifoldParam`, whose spatial coordinates are drawn N(0, `init_scale`²). `curvature`
    is as in `HypRegressionPoincare`, and the other arguments as in `ClampedHead`.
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
        self.curvature, self.init_scale = follow(curvature), init_scale
        shared = Shared(rngs=rngs, input_space=input_space, param_dtype=param_dtype, class_axis=class_axis)
        super().__init__(manifold_module, in_dim, out_dim, **shared)

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.prototypes = self.point_param("prototypes", Draw("normal", self.init_scale), rngs, dtype)
        self.prototypes.set_value(
            _projected(self.manifold, self.prototypes[...], self.resolve_curvature(None))
        )

    def points(self, x: Array, c: Array) -> Points:
        # As in `dist`, a hyperboloid point's time follows from its other coordinates.
        return super().points(x if self.input_space == "tangent" else self.manifold.proj(x, c), c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        point = self.manifold.to_unit(self.manifold.proj(rows["prototypes"], c), c)
        time = point.time[:, 0]
        return Planes(time, -point.space, jnp.full_like(time, -1) / jnp.sqrt(c), jnp.zeros_like(time))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _projected(manifold: Hyperbolic, drawn: Array, c: Array) -> Array:
    """On the manifold, but for the padding's rows of zeros."""
    return jnp.where(drawn.any(axis=1, keepdims=True), manifold.proj(drawn, c), 0).astype(drawn.dtype)


class DistanceSpec(HyperbolicSpec):
    module = DistanceHead
    fast_precision = "bfloat16x3"  # Near classes differ by a small part of a product.
    has_points = True

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return DistanceHead(
            *(Hyperboloid(), self.dim + 1, classes),
            rngs=rngs,
            input_space="tangent",
            curvature=curvature,
            init_scale=0.01 * self.init_scale,
        )

    def contrast(self, radius: float) -> float:
        return self.unit_length * math.acosh(math.cosh(radius / self.unit_length) ** 2)

    def row_length(self, radius: float) -> float:
        return radius

    def vectors(self, head: Head, rows: Rows, c: ArrayLike) -> Array:
        assert isinstance(head, DistanceHead)
        return head.manifold.logmap_0(head.manifold.proj(rows["prototypes"], c), c)[:, 1:]

    def of_vectors(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        assert isinstance(head, DistanceHead)
        return {"prototypes": head.manifold.expmap_0(tangent_at_origin(head.manifold, vectors), c)}

    def unused(self, data: Statistics) -> dict[str, str]:
        return {"table_dtype": "the distance head's rows are points, which stay float32"}
