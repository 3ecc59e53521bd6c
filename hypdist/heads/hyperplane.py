"""Heads whose logit is a signed distance to a hyperplane that is set by a direction and a shift."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.errors import require_positive
from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import HyperbolicHead, InputSpace, Shared
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Asinh
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid, Poincare, ProperVelocity, unit
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.manifolds.vectors import norm
from hypdist.sharding.draws import Draw
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class ClampedHead(HyperbolicHead):
    """A head with the link asinh ∘ clamp.

    Args:
        manifold_module: the model of the input. Its `dtype` is the compute type.
        in_dim: the input's width, which on the hyperboloid includes time.
        out_dim: the global class count.
        input_space: "manifold" for points, "tangent" for tangent vectors at the origin.
        clamping_factor: caps asinh's argument smoothly at this times ln(2/ε), as hyperbolix did up to
            1.0.0; gradients stop beyond. None turns the cap off, as in hyperbolix 1.4.0.
        smoothing_factor: how sharply the cap sets in.
        param_dtype: the storage type.
        class_axis: the mesh axis, or axes, that split the classes; None replicates them.
    """

    def __init__(
        self,
        manifold_module: Hyperbolic,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        input_space: InputSpace = "manifold",
        clamping_factor: float | None = 1.0,
        smoothing_factor: float = 50.0,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        require_positive(clamping_factor=clamping_factor, smoothing_factor=smoothing_factor)
        self.clamping_factor, self.smoothing_factor = clamping_factor, smoothing_factor
        self.link = Asinh(clamping_factor, smoothing_factor)
        shared = Shared(rngs=rngs, input_space=input_space, param_dtype=param_dtype, class_axis=class_axis)
        super().__init__(manifold_module, in_dim, out_dim, **shared)


class HyperplaneHead(ClampedHead):
    """logit = |z| · signed distance to the hyperplane orthogonal to z at expmap_0(r ẑ), both in the metric.

    z is a row of `kernel` (classes, dim) and r the entry of `bias` (classes, 1).
    """

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        kernel, bias = self._draws()
        self.kernel = self.class_param("kernel", kernel, (self.dim,), rngs, dtype)
        self.bias = self.class_param("bias", bias, (1,), rngs, dtype)

    def _draws(self) -> tuple[Draw, Draw]:
        return Draw("normal", (2 * self.dim * self.num_classes) ** -0.5), Draw("normal", 0.01)

    def planes(self, rows: Rows, c: Array) -> Planes:
        z, s = rows["kernel"], jnp.sqrt(c)
        length = norm(z)[:, 0]
        time, stretch = unit.hyperplane(self.model.origin_stretch * s * rows["bias"][:, 0])
        scale = self.model.origin_stretch / s * length
        return Planes(time, (stretch / length)[:, None] * z, scale, jnp.zeros_like(scale))


class HypRegressionPoincarePP(HyperplaneHead):
    """The HNN++ head on the Poincaré ball (Shimizu et al. 2020). `ClampedHead` has the arguments."""

    model = Poincare


class HypRegressionHyperboloid(HyperplaneHead):
    """The Lorentz head on the hyperboloid (Bdeir et al. 2023). `ClampedHead` has the arguments."""

    model = Hyperboloid


class HypRegressionPV(HyperplaneHead):
    """The proper velocity head (Chen et al. 2026). `ClampedHead` has the arguments."""

    model = ProperVelocity

    def _draws(self) -> tuple[Draw, Draw]:
        return Draw("normal", 0.01), Draw("uniform", 0.001)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSpec(HyperbolicSpec):
    clamping_factor: float | None = None

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return self._instance(classes, rngs=rngs, clamping_factor=self.clamping_factor)


class PoincarePPSpec(ClampedSpec):
    module = HypRegressionPoincarePP

    def contrast(self, radius: float) -> float:
        return 2 * radius


class HyperboloidSpec(ClampedSpec):
    module = HypRegressionHyperboloid


class PVSpec(ClampedSpec):
    module = HypRegressionPV
