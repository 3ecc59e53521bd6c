"""The hyperboloid (Lorentz) model."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hypdist.manifolds import unit
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.proper_velocity import ProperVelocity, lorentz_factor
from hypdist.manifolds.vectors import dot, norm


def with_time(space: Array, c: ArrayLike) -> Array:
    """Prepends the time coordinate that puts these spatial coordinates on the hyperboloid."""
    return jnp.concatenate([lorentz_factor(space, c) / jnp.sqrt(c), space], axis=-1)


class Hyperboloid(Hyperbolic):
    """The hyperboloid (Lorentz) model: the points x = (x₀, x_s) with x₀² − |x_s|² = 1/c and x₀ > 0.

    The time coordinate x₀ comes first, so a point of d-dimensional space has d + 1 entries. The distance is

        dist(x, y) = acosh(c (x₀ y₀ − x_s · y_s)) / √c

    Far from the origin, that subtraction loses its precision. So the methods work on the spatial coordinates,
    as `ProperVelocity` does. They then choose each result's time coordinate so that a point lies on the
    hyperboloid, and a vector is tangent to it.

    `Manifold` documents the methods; this model adds `compute_mlr` and `busemann`.

    Args:
        dtype: The type that methods compute in and return: float32 or float64.
        c: Stored for you to pass to the methods, as in hyperbolix. No method reads it.

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds import Hyperboloid
        >>> hyperboloid = Hyperboloid()
        >>> x = hyperboloid.expmap_0(jnp.array([0.0, 1.0, 0.0]), c=1.0)
        >>> print(np.asarray(x).round(3))  # (cosh 1, sinh 1, 0)
        [1.543 1.175 0.   ]
        >>> print(f"{hyperboloid.dist_0(x, c=1.0):.3f}")
        1.000
    """

    time_entries = 1

    compute_mlr = Hyperbolic._mlr
    busemann = Hyperbolic._busemann

    @property
    def _chart(self) -> ProperVelocity:
        """The same space in spatial coordinates alone. Most methods delegate to it."""
        return ProperVelocity(self.dtype)

    def _space(self, x: ArrayLike) -> Array:
        """The spatial coordinates of a point or tangent vector, in the compute type."""
        return jnp.asarray(x, self.dtype)[..., 1:]

    def _point(self, space: Array, c: ArrayLike) -> Array:
        """The point that has these spatial coordinates."""
        c, space = self._cast(c, space)
        return with_time(space, c)

    def _tangent(self, space: Array, x: ArrayLike, c: ArrayLike) -> Array:
        """The tangent vector v at x that has these spatial coordinates. Tangency means x₀ v₀ = x_s · v_s."""
        x = self.proj(x, c)
        return jnp.concatenate([dot(x[..., 1:], space) / x[..., :1], space], axis=-1)

    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        c, x = self._cast(c, x)
        points = unit.from_coordinates(jnp.sqrt(c) * x[..., :1], jnp.sqrt(c) * x[..., 1:])
        # `gap` stands for time − |space|, but is computed as 1 / (time + |space|). The two agree only on
        # the hyperboloid, and x₀ is an input that can vary by itself, so their gradients differ.
        # Keep the accurate value, and give it the gradient of the difference. Then both branches of
        # `unit.horosphere_argument`, only one of which uses `gap`, have the same gradient.
        difference = points.time - norm(points.space)
        gap = lax.stop_gradient(points.gap) + (difference - lax.stop_gradient(difference))
        return points._replace(gap=gap)

    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        return self._point(self._space(x), c)

    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        return self._point(self._chart.addition(self._space(x), self._space(y), c), c)

    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        return self._chart.dist(self._space(x), self._space(y), c)

    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self._point(self._chart.expmap(self._space(v), self._space(x), c), c)

    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        return self._point(self._chart.expmap_0(self._space(v), c), c)

    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self._tangent(self._chart.logmap(self._space(y), self._space(x), c), x, c)

    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        return self._tangent(self._chart.logmap_0(self._space(y), c), self.origin_like(y, c), c)

    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        return self._tangent(self._chart.ptransp(self._space(v), self._space(x), self._space(y), c), y, c)

    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self._chart.tangent_inner(self._space(u), self._space(v), self._space(x), c)

    def tangent_proj(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, v, x = self._cast(c, v, x)
        minkowski_product = dot(x[..., 1:], v[..., 1:]) - x[..., :1] * v[..., :1]
        return v + c * minkowski_product * x

    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, grad, x = self._cast(c, grad, self.proj(x, c))
        # The chain rule, with time as a function of the spatial coordinates: ∂x₀/∂x_s = x_s / x₀.
        spatial_grad = grad[..., 1:] + grad[..., :1] / x[..., :1] * x[..., 1:]
        return self._tangent(self._chart.egrad2rgrad(spatial_grad, x[..., 1:], c), x, c)

    def is_in_manifold(self, x: ArrayLike, c: ArrayLike) -> Array:
        c, x = self._cast(c, x)
        time = self.proj(x, c)[..., 0]
        return jnp.abs(x[..., 0] / time - 1) < jnp.finfo(self.dtype).eps ** 0.5
