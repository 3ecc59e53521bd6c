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
    """The point of the hyperboloid with these spatial coordinates."""
    return jnp.concatenate([lorentz_factor(space, c) / jnp.sqrt(c), space], axis=-1)


class Hyperboloid(Hyperbolic):
    """The sheet x₀² − |x_s|² = 1/c, x₀ > 0, time first.

    Geodesics are computed from the spatial coordinates, in `ProperVelocity`, and the time entry is
    rebuilt: results lie on the sheet, or tangent to it, and no Minkowski product cancels.
    """

    time_entries = 1

    compute_mlr = Hyperbolic._mlr
    busemann = Hyperbolic._busemann

    @property
    def _chart(self) -> ProperVelocity:
        return ProperVelocity(self.dtype)

    def _space(self, x: ArrayLike) -> Array:
        return jnp.asarray(x, self.dtype)[..., 1:]

    def _point(self, space: Array, c: ArrayLike) -> Array:
        c, space = self._cast(c, space)
        return with_time(space, c)

    def _tangent(self, space: Array, x: ArrayLike, c: ArrayLike) -> Array:
        x = self.proj(x, c)
        return jnp.concatenate([dot(x[..., 1:], space) / x[..., :1], space], axis=-1)

    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        c, x = self._cast(c, x)
        points = unit.from_coordinates(jnp.sqrt(c) * x[..., :1], jnp.sqrt(c) * x[..., 1:])
        # Time is a free input here, so the gap takes the derivative of the difference that it stands for.
        difference = points.time - norm(points.space)
        return points._replace(
            gap=lax.stop_gradient(points.gap) + (difference - lax.stop_gradient(difference))
        )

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
        return v + c * (dot(x[..., 1:], v[..., 1:]) - x[..., :1] * v[..., :1]) * x

    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, grad, x = self._cast(c, grad, self.proj(x, c))
        in_chart = grad[..., 1:] + grad[..., :1] / x[..., :1] * x[..., 1:]
        return self._tangent(self._chart.egrad2rgrad(in_chart, x[..., 1:], c), x, c)

    def is_in_manifold(self, x: ArrayLike, c: ArrayLike) -> Array:
        c, x = self._cast(c, x)
        time = self.proj(x, c)[..., 0]
        return jnp.abs(x[..., 0] / time - 1) < jnp.finfo(self.dtype).eps ** 0.5
