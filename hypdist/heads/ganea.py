"""The head whose hyperplanes pass through learned points of the ball."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import InputSpace
from hypdist.heads.hyperplane import ClampedHead, ClampedSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Poincare, poincare
from hypdist.manifolds.parameters import Curvature, LearnableCurvature, follow
from hypdist.manifolds.vectors import dot, norm, shrinkage
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class HypRegressionPoincare(ClampedHead):
    """The hyperbolic logistic regression of Ganea et al. 2018, on the Poincaré ball.

    A class is the hyperplane through its point p, a row of `bias`, normal to its row z of `kernel`:

        logit = 2|z| · (signed distance from x to that hyperplane)

    Train it with one of the Riemannian optimizers, which keep each p inside the ball.

    Args:
        manifold_module: A `Poincare`. Its `dtype` is the compute type.
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin.
        clamping_factor: Smoothly caps sinh(√c · distance) at this times ln(2/ε), for the compute type's
            epsilon ε, as hyperbolix did up to 1.0.0. No gradient passes beyond the cap. None turns it off, as
            in hyperbolix 1.4.0.
        smoothing_factor: How sharply the cap sets in.
        curvature: The c of the ball that holds `bias`, and so of every call: a number, a
            `LearnableCurvature`, or a lambda that returns the value of one.
        param_dtype: The type that the parameters are stored in. `bias` is float32 at least.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The normals, (out_dim, in_dim).
        bias: A `ManifoldParam` with a point on each hyperplane, (out_dim, in_dim).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionPoincare
        >>> from hypdist.manifolds import Poincare
        >>> head = HypRegressionPoincare(Poincare(), 4, 10, rngs=nnx.Rngs(0), curvature=0.5)
        >>> head.bias.shape, head(jnp.full((2, 4), 0.1)).shape
        ((10, 4), (2, 10))
    """

    model = Poincare

    def __init__(
        self,
        manifold_module: Poincare,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        input_space: InputSpace = "manifold",
        clamping_factor: float | None = 1.0,
        smoothing_factor: float = 50.0,
        curvature: Curvature = 1.0,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        self.curvature = follow(curvature)
        super().__init__(
            manifold_module,
            in_dim,
            out_dim,
            rngs=rngs,
            input_space=input_space,
            clamping_factor=clamping_factor,
            smoothing_factor=smoothing_factor,
            param_dtype=param_dtype,
            class_axis=class_axis,
        )

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.kernel = self.class_param("kernel", Initializer("normal", 1.0), (self.dim,), rngs, dtype)
        self.bias = self.point_param("bias", Initializer("normal", 0.01), rngs, dtype)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # W is the hyperplane's unit normal on the hyperboloid, so that X · W = sinh(√c · signed distance):
        #     W = (−g, ẑ + g q),  where ẑ = z/|z|,  q = √c · proj(p)  and  g = 2 q·ẑ / (1 − |q|²).
        # proj only shortens a p that is too near the boundary, so q = `q_over_p` · p, with one factor for
        # each class. q itself is never formed, which saves a second (classes, dim) array.
        z, p = rows["kernel"], rows["bias"]
        sqrt_c = jnp.sqrt(c)
        z_length, p_length = norm(z), norm(p)
        q_over_p = sqrt_c * shrinkage(p_length, poincare.max_norm(c))
        twice_q_dot_z = 2 * q_over_p * dot(p, z)
        q_length = q_over_p * p_length
        margin = poincare.margin(q_length**2, c=1)  # 1 − |q|², kept positive
        g = twice_q_dot_z / (z_length * margin)
        scale = 2 / sqrt_c * z_length[:, 0]
        return Planes(
            time=-g[:, 0],
            space=(1 / z_length) * z + (g * q_over_p) * p,
            scale=scale,
            offset=jnp.zeros_like(scale),
        )


class GaneaSpec(ClampedSpec):
    module = HypRegressionPoincare
    has_points = True

    def logit_gap(self, radius: float) -> float:
        return 2 * radius  # The logit is 2|z| times the distance.

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return self._instance(classes, rngs=rngs, clamping_factor=self.clamping_factor, curvature=curvature)
