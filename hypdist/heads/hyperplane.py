"""Heads whose logit is a signed distance to a hyperplane that is set by a direction and a shift."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.errors import require_positive
from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import HyperbolicHead, InputSpace
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Asinh
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid, Poincare, ProperVelocity, unit
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.manifolds.vectors import norm
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class ClampedHead(HyperbolicHead):
    """A head whose link is asinh, after a smooth clamp of its argument that `clamping_factor` sets."""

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
        self.clamping_factor = clamping_factor
        self.smoothing_factor = smoothing_factor
        self.link = Asinh(clamping_factor, smoothing_factor)
        super().__init__(
            manifold_module,
            in_dim,
            out_dim,
            rngs=rngs,
            input_space=input_space,
            param_dtype=param_dtype,
            class_axis=class_axis,
        )


class HyperplaneHead(ClampedHead):
    """A head whose class is the hyperplane through expmap_0(r ẑ), orthogonal to z.

    z is a row of `kernel` (classes, dim), ẑ = z/|z|, and r is the entry of `bias` (classes, 1). The logit is
    the signed distance to the hyperplane times the length of z, both in the manifold's metric.
    """

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        kernel, bias = self._initializers()
        self.kernel = self.class_param("kernel", kernel, (self.dim,), rngs, dtype)
        self.bias = self.class_param("bias", bias, (1,), rngs, dtype)

    def _initializers(self) -> tuple[Initializer, Initializer]:
        """The initial distributions of `kernel` and of `bias`."""
        return Initializer("normal", (2 * self.dim * self.num_classes) ** -0.5), Initializer("normal", 0.01)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # W = (−sinh t, cosh t · ẑ), where t is √c times the hyperplane's signed distance from the origin.
        # `origin_stretch` turns the coordinate lengths r and |z| into lengths in the manifold's metric. It
        # is 2 on the Poincaré ball, and 1 in the other models.
        z = rows["kernel"]
        sqrt_c = jnp.sqrt(c)
        length = norm(z)[:, 0]
        t = self.model.origin_stretch * sqrt_c * rows["bias"][:, 0]
        minus_sinh_t, cosh_t = unit.hyperplane(t)
        scale = self.model.origin_stretch / sqrt_c * length
        space = (cosh_t / length)[:, None] * z
        return Planes(time=minus_sinh_t, space=space, scale=scale, offset=jnp.zeros_like(scale))


class HypRegressionPoincarePP(HyperplaneHead):
    """The HNN++ head on the Poincaré ball (Shimizu et al. 2020).

    A class is a hyperplane, set by its row z of `kernel` and its `bias` r. The logit is 2|z| times the signed
    distance to it. With ẑ = z/|z|, λ = 2 / (1 − c|x|²) and t = 2√c r,

        logit = 2|z|/√c · asinh(cosh t · √c λ x · ẑ − sinh t · (λ − 1))

    Args:
        manifold_module: A `Poincare`. Its `dtype` is the compute type.
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin.
        clamping_factor: Smoothly caps asinh's argument at this times ln(2/ε), for the compute type's epsilon
            ε, as hyperbolix did up to 1.0.0. No gradient passes beyond the cap. None turns it off, as in
            hyperbolix 1.4.0.
        smoothing_factor: How sharply the cap sets in.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The normals, (out_dim, in_dim).
        bias: Each hyperplane's shift along its normal, (out_dim, 1).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionPoincarePP
        >>> from hypdist.manifolds import Poincare
        >>> head = HypRegressionPoincarePP(Poincare(), 4, 10, rngs=nnx.Rngs(0), clamping_factor=None)
        >>> head(jnp.full((2, 4), 0.1), c=1.0).shape
        (2, 10)
    """

    model = Poincare


class HypRegressionHyperboloid(HyperplaneHead):
    """The Lorentz logistic regression head on the hyperboloid (Bdeir et al. 2023).

    A class is a hyperplane, set by its row z of `kernel` and its `bias` r. The logit is |z| times the signed
    distance to it. With x = (x₀, x_s), ẑ = z/|z| and t = √c r,

        logit = |z|/√c · asinh(√c (cosh t · x_s · ẑ − sinh t · x₀))

    Args:
        manifold_module: A `Hyperboloid`. Its `dtype` is the compute type.
        in_dim: The width of the input, including its time coordinate.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin, whose
            time coordinate is ignored.
        clamping_factor: Smoothly caps asinh's argument at this times ln(2/ε), for the compute type's epsilon
            ε, as hyperbolix did up to 1.0.0. No gradient passes beyond the cap. None turns it off, as in
            hyperbolix 1.4.0.
        smoothing_factor: How sharply the cap sets in.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The normals, (out_dim, in_dim − 1).
        bias: Each hyperplane's shift along its normal, (out_dim, 1).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionHyperboloid, lift
        >>> from hypdist.manifolds import Hyperboloid
        >>> head = HypRegressionHyperboloid(Hyperboloid(), 5, 10, rngs=nnx.Rngs(0))
        >>> x = lift(head, jnp.ones((2, 4)))
        >>> x.shape, head(x).shape
        ((2, 5), (2, 10))
    """

    model = Hyperboloid


class HypRegressionPV(HyperplaneHead):
    """The logistic regression head in proper velocity coordinates (Chen et al. 2026).

    A class is a hyperplane, set by its row z of `kernel` and its `bias` r. The logit is |z| times the signed
    distance to it. With ẑ = z/|z| and t = √c r,

        logit = |z|/√c · asinh(cosh t · √c x · ẑ − sinh t · √(1 + c|x|²))

    Args:
        manifold_module: A `ProperVelocity`. Its `dtype` is the compute type.
        in_dim: The width of the input. Every vector of this width is a point.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin.
        clamping_factor: Smoothly caps asinh's argument at this times ln(2/ε), for the compute type's epsilon
            ε, as hyperbolix did up to 1.0.0. No gradient passes beyond the cap. None turns it off, as in
            hyperbolix 1.4.0.
        smoothing_factor: How sharply the cap sets in.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The normals, (out_dim, in_dim).
        bias: Each hyperplane's shift along its normal, (out_dim, 1).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionPV
        >>> from hypdist.manifolds import ProperVelocity
        >>> head = HypRegressionPV(ProperVelocity(), 4, 10, rngs=nnx.Rngs(0))
        >>> head(jnp.ones((2, 4)), c=1.0).shape
        (2, 10)
    """

    model = ProperVelocity

    def _initializers(self) -> tuple[Initializer, Initializer]:
        return Initializer("normal", 0.01), Initializer("uniform", 0.001)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSpec(HyperbolicSpec):
    """The spec of a `ClampedHead`."""

    clamping_factor: float | None = None
    """Off by default, as the clamp is slower and stops gradients. The constructors' default, 1.0, is there
    to match hyperbolix 1.0.0."""

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        return self._instance(classes, rngs=rngs, clamping_factor=self.clamping_factor)


class PoincarePPSpec(ClampedSpec):
    module = HypRegressionPoincarePP

    def logit_gap(self, radius: float) -> float:
        return 2 * radius  # The logit is 2|z| times the distance.


class HyperboloidSpec(ClampedSpec):
    module = HypRegressionHyperboloid


class PVSpec(ClampedSpec):
    module = HypRegressionPV
