"""What every manifold offers."""

from __future__ import annotations

import abc
import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError
from hypdist.manifolds import unit
from hypdist.manifolds.vectors import MIN_NORM, as_curvature


@dataclasses.dataclass(frozen=True)
class Manifold(abc.ABC):
    """The base class of all manifolds: a space of constant curvature −c.

    Methods act on the last axis and broadcast over the others. So they take one point, a batch or a sharded
    table, keep its sharding, and work under `jax.vmap`. In their shapes, `width` is the dimension of the
    space, plus one on the hyperboloid.

    Every method takes c as an argument, so that it can be learned. It is one positive number; any other value
    raises `ValueError`, unless it is traced.

    Args:
        dtype: The type that methods compute in and return: float32 or float64.
        c: Stored for you to pass to the methods, as in hyperbolix. No method reads it.

    Raises:
        ValueError: If `dtype` is any other type.

    Example:
        >>> import jax.numpy as jnp
        >>> from hypdist.manifolds import Euclidean, Poincare
        >>> x, y = jnp.array([0.5, 0.0]), jnp.array([-0.5, 0.0])
        >>> for manifold in (Euclidean(), Poincare()):
        ...     print(f"{manifold.dist(x, y, c=1.0):.3f}")
        1.000
        2.197
    """

    dtype: DTypeLike = jnp.float32
    c: float = dataclasses.field(default=1.0, kw_only=True)

    # Code written for the hyperbolix library passes these as `version_idx`, to choose a formula for the
    # distance. Here each manifold has only one formula, so they have no effect.
    VERSION_DEFAULT = VERSION_SMOOTHENED = VERSION_MOBIUS_DIRECT = VERSION_MOBIUS = VERSION_METRIC_TENSOR = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        if self.dtype not in (jnp.float32, jnp.float64):
            raise UsageError(
                f"a manifold computes in float32 or float64, not {self.dtype}; "
                "to multiply in bfloat16, pass precision='bfloat16' to the loss"
            )

    def _cast(self, c: ArrayLike, *arrays: ArrayLike) -> tuple[Array, ...]:
        """Checks c, and returns it and then the arrays in the compute type."""
        return as_curvature(c, self.dtype), *(jnp.asarray(array, self.dtype) for array in arrays)

    @abc.abstractmethod
    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        """Moves coordinates onto the manifold, as is needed after rounding or a Euclidean step.

        The ball caps the norm just inside its boundary, and the hyperboloid recomputes the time coordinate.
        In the other spaces every vector is a point already.

        Args:
            x: Coordinates, (..., width).
            c: The curvature is −c.

        Returns:
            Points of the manifold, (..., width).
        """

    @abc.abstractmethod
    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """Computes x ⊕ y: y, moved by the translation that takes the origin to x.

        On the ball this is Möbius addition. In hyperbolic space it is not commutative.

        Args:
            x: Points, (..., width).
            y: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The points x ⊕ y, (..., width).
        """

    @abc.abstractmethod
    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        """Computes the length of the geodesic from x to y.

        Args:
            x: Points, (..., width).
            y: Points, (..., width).
            c: The curvature is −c.
            version_idx: Ignored. In hyperbolix it chooses among formulas.

        Returns:
            The distances, (...).
        """

    @abc.abstractmethod
    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The exponential map: follows the geodesic that leaves x with velocity v for unit time.

        Args:
            v: Tangent vectors at x, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The points reached, (..., width), at distance `tangent_norm(v, x, c)` from x.
        """

    @abc.abstractmethod
    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        """The exponential map at the origin, which is the usual way from vectors to points.

        Args:
            v: Tangent vectors at the origin, (..., width). On the hyperboloid their time entry is ignored.
            c: The curvature is −c.

        Returns:
            Points, (..., width), at distance |v| from the origin, or 2|v| on the ball.
        """

    @abc.abstractmethod
    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The logarithmic map, which inverts `expmap`: finds the velocity at x that leads to y.

        Args:
            y: The points to reach, (..., width).
            x: The points to start from, (..., width).
            c: The curvature is −c.

        Returns:
            Tangent vectors at x, (..., width), whose `tangent_norm` is `dist(x, y, c)`.
        """

    @abc.abstractmethod
    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        """The logarithmic map at the origin, which inverts `expmap_0`.

        Args:
            y: Points, (..., width).
            c: The curvature is −c.

        Returns:
            Tangent vectors at the origin, (..., width).
        """

    @abc.abstractmethod
    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """Parallel transport: carries v along the geodesic from x to y, keeping lengths and angles.

        Args:
            v: Tangent vectors at x, (..., width).
            x: The points to start from, (..., width).
            y: The points to reach, (..., width).
            c: The curvature is −c.

        Returns:
            Tangent vectors at y, (..., width).
        """

    @abc.abstractmethod
    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Computes the inner product ⟨u, v⟩ in the metric at x.

        Args:
            u: Tangent vectors at x, (..., width).
            v: Tangent vectors at x, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The inner products, (...).
        """

    @abc.abstractmethod
    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Converts a Euclidean gradient, as `jax.grad` gives it, to the Riemannian gradient.

        Args:
            grad: A function's gradient with respect to the coordinates of x, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The tangent vectors g at x, (..., width), with ⟨g, v⟩ = grad · v for every tangent vector v.
        """

    def origin_like(self, x: ArrayLike, c: ArrayLike) -> Array:
        """Makes copies of the origin: zeros, except for the time coordinate 1/√c on the hyperboloid.

        Args:
            x: An array whose shape and sharding the result takes, (..., width).
            c: The curvature is −c.

        Returns:
            The origin at every position, (..., width).
        """
        return self.proj(jnp.zeros_like(x), c)

    def scalar_mul(self, r: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Computes r ⊗ x = expmap_0(r · logmap_0(x)): the point r times as far from the origin.

        Args:
            r: One factor, or one for each point, (...) or (..., 1).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The points r ⊗ x, (..., width).
        """
        c, r, x = self._cast(c, r, x)
        if r.ndim != x.ndim:
            r = r[..., None]
        return self.expmap_0(r * self.logmap_0(x, c), c)

    def dist_0(self, x: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        """Computes the distance from the origin to x.

        Args:
            x: Points, (..., width).
            c: The curvature is −c.
            version_idx: Ignored. In hyperbolix it chooses among formulas.

        Returns:
            The distances, (...).
        """
        return self.tangent_norm(self.logmap_0(x, c), self.origin_like(x, c), c)

    def retraction(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Computes proj(x + v), a cheaper step that equals `expmap` to first order.

        Args:
            v: Tangent vectors at x, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The points reached, (..., width).
        """
        c, v, x = self._cast(c, v, x)
        return self.proj(x + v, c)

    def ptransp_0(self, v: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """Parallel transport from the origin to y.

        Args:
            v: Tangent vectors at the origin, (..., width).
            y: The points to reach, (..., width).
            c: The curvature is −c.

        Returns:
            Tangent vectors at y, (..., width).
        """
        return self.ptransp(v, self.origin_like(y, c), y, c)

    def tangent_norm(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Computes the length √⟨v, v⟩ in the metric at x.

        Args:
            v: Tangent vectors at x, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The lengths, (...). They are at least 1e-12, which keeps the gradient finite at v = 0.
        """
        return jnp.sqrt(jnp.maximum(self.tangent_inner(v, v, x, c), MIN_NORM**2))

    def tangent_proj(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Projects v onto the tangent space at x. Only on the hyperboloid does that change it.

        Args:
            v: Vectors, (..., width).
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            Tangent vectors at x, (..., width).
        """
        c, v = self._cast(c, v)
        return v

    def is_in_manifold(self, x: ArrayLike, c: ArrayLike) -> Array:
        """Tests whether x is a point of the manifold, up to rounding.

        Args:
            x: Coordinates, (..., width).
            c: The curvature is −c.

        Returns:
            Booleans, (...).
        """
        c, x = self._cast(c, x)
        return jnp.all(jnp.isfinite(x), axis=-1)


class Hyperbolic(Manifold):
    """The base class of the three models, or coordinate systems, of hyperbolic space.

    Each converts its points to the unit hyperboloid (see `unit`), so that the heads, which are the
    classifier's output layers, need only one formula for all three.

    `_mlr` and `_busemann` work for all three. They are private here because their public names follow
    hyperbolix and differ by subclass: `_mlr` is `compute_mlr_pp` on the ball, and `compute_mlr` elsewhere.
    """

    time_entries: ClassVar[int] = 0
    """How many time coordinates come before the spatial ones: 1 on the hyperboloid, otherwise 0."""

    origin_stretch: ClassVar[float] = 1.0
    """The factor by which the metric stretches lengths at the origin: 2 on the ball, otherwise 1."""

    @abc.abstractmethod
    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        """Maps points to the unit hyperboloid, where the heads compute their logits.

        Args:
            x: Points, (..., width).
            c: The curvature is −c.

        Returns:
            The same points, rescaled to curvature −1, with their time and space coordinates apart.
        """

    def tangent_to_unit(self, v: ArrayLike, c: ArrayLike) -> unit.Points:
        """Computes `to_unit(expmap_0(v))` without forming the point in this model's coordinates.

        That avoids the ball's limit: in float32 it cannot hold a point beyond √c · distance ≈ 12.

        Args:
            v: Tangent vectors at the origin, (..., width).
            c: The curvature is −c.

        Returns:
            Points of the unit hyperboloid, as `to_unit` gives them.
        """
        c, v = self._cast(c, v)
        return unit.from_tangent(self.origin_stretch * jnp.sqrt(c) * v[..., self.time_entries :])

    def _mlr(
        self,
        x: ArrayLike,
        z: ArrayLike,
        r: ArrayLike,
        c: ArrayLike,
        clamping_factor: float | None = None,
        smoothing_factor: float = 50.0,
    ) -> Array:
        """Computes the logits of hyperbolic multinomial logistic regression (MLR), for all classes at once.

        Each is the signed distance from x to the hyperplane through expmap_0(r z/|z|) that is orthogonal to
        z, times the length of z in the metric.

        Args:
            x: Points, (..., width).
            z: Each class's normal, in spatial coordinates, (classes, dim).
            r: Each hyperplane's shift along its normal, (classes, 1).
            c: The curvature is −c.
            clamping_factor: Smoothly caps sinh(√c · distance) at this times ln(2/ε), for the compute type's
                epsilon ε. None sets no cap.
            smoothing_factor: How sharply the cap sets in.

        Returns:
            The logits, (..., classes).
        """
        c, z, r = self._cast(c, z, r)
        sqrt_c = jnp.sqrt(c)
        # r and |z| are lengths in coordinates, which `origin_stretch` turns into lengths in the metric.
        # Distances on the unit hyperboloid are √c times those here.
        shift = self.origin_stretch * sqrt_c * r
        logits = unit.hyperplane_logits(self.to_unit(x, c), z, shift, clamping_factor, smoothing_factor)
        return self.origin_stretch / sqrt_c * logits

    def _busemann(self, x: ArrayLike, v: ArrayLike, c: ArrayLike) -> Array:
        """Computes the Busemann function of the point at infinity in the direction v.

        It is the limit of dist(x, γ(t)) − t along the unit-speed ray γ from the origin: 0 at the origin, and
        falling as x moves toward v.

        Args:
            x: Points, (..., width).
            v: Unit vectors, in spatial coordinates, (..., dim).
            c: The curvature is −c.

        Returns:
            The function's values, (...).
        """
        c, v = self._cast(c, v)
        return jnp.log(unit.horosphere_argument(self.to_unit(x, c), v))[..., 0] / jnp.sqrt(c)
