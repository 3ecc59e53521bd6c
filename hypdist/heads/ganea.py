"""The head whose hyperplanes pass through learned points of the ball."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import InputSpace, Shared
from hypdist.heads.hyperplane import ClampedHead, ClampedSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Poincare, poincare
from hypdist.manifolds.parameters import Curvature, LearnableCurvature, follow
from hypdist.manifolds.vectors import dot, norm, shrinkage
from hypdist.sharding.draws import Draw
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class HypRegressionPoincare(ClampedHead):
    """The head of Ganea et al. 2018: logit = 2|z| · signed distance to the hyperplane through p, normal to z.

    z is a row of `kernel` and p a row of `bias`, both (classes, dim). `bias` is a `ManifoldParam`, stored
    in float32 at least: train it with `riemannian_adam` or `riemannian_sgd`.

    `curvature` is the c of the ball that holds `bias`, and so the c of every call: a number, a
    `LearnableCurvature`, or a lambda that returns the value of one. `ClampedHead` has the other arguments.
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
        shared = Shared(rngs=rngs, input_space=input_space, param_dtype=param_dtype, class_axis=class_axis)
        clamp = {"clamping_factor": clamping_factor, "smoothing_factor": smoothing_factor}
        super().__init__(manifold_module, in_dim, out_dim, **shared, **clamp)  # type: ignore[arg-type]

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.kernel = self.class_param("kernel", Draw("normal", 1.0), (self.dim,), rngs, dtype)
        self.bias = self.point_param("bias", Draw("normal", 0.01), rngs, dtype)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # With q = √c · proj(p), kept as a factor on p so that no second (classes, dim) array is made.
        z, p, s = rows["kernel"], rows["bias"], jnp.sqrt(c)
        length, p_length = norm(z), norm(p)
        to_q = s * shrinkage(p_length, poincare.max_norm(c))
        g = 2 * to_q * dot(p, z) / (length * poincare.margin((to_q * p_length) ** 2, 1))
        scale = 2 / s * length[:, 0]
        return Planes(-g[:, 0], (1 / length) * z + (g * to_q) * p, scale, jnp.zeros_like(scale))


class GaneaSpec(ClampedSpec):
    module = HypRegressionPoincare
    has_points = True

    def contrast(self, radius: float) -> float:
        return 2 * radius

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return self._instance(classes, rngs=rngs, clamping_factor=self.clamping_factor, curvature=curvature)
