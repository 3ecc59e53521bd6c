"""The proper velocity model: the hyperboloid, with each point given by its spatial coordinates alone."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.manifolds import unit
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.vectors import MAX_RADIUS, MIN_NORM, dot, norm


def lorentz_factor(x: Array, c: ArrayLike) -> Array:
    """The Lorentz factor γ = √(1 + c|x|²), which is cosh ρ for ρ = √c · dist_0(x)."""
    return jnp.sqrt(1 + c * dot(x, x))


def half_chord(x: Array, y: Array, c: Array) -> Array:
    """Computes sinh(D/2), where D = √c · dist(x, y), keeping a last axis of length 1.

    That is half the length of the chord from x to y on the unit hyperboloid, in the Minkowski metric.

    For points at radii ρ₁ and ρ₂, an angle θ apart, the hyperbolic law of cosines can be written as a sum,
    whose terms cannot cancel:

        sinh²(D/2) = sinh²((ρ₁ − ρ₂)/2) + sinh ρ₁ · sinh ρ₂ · sin²(θ/2)
    """
    norm_x, norm_y = norm(x), norm(y)
    s = jnp.sqrt(c)
    radial = jnp.sinh((jnp.arcsinh(s * norm_x) - jnp.arcsinh(s * norm_y)) / 2)
    turn = x / norm_x - y / norm_y  # Its length is 2 sin(θ/2).
    return jnp.sqrt(jnp.maximum(radial**2 + c * norm_x * norm_y * dot(turn, turn) / 4, MIN_NORM**2))


class ProperVelocity(Hyperbolic):
    """The proper velocity model: hyperbolic space in the hyperboloid's spatial coordinates.

    Every vector of ℝᵈ is a point, so there is no boundary to round across and no constraint to keep. The
    metric at x is u · v − c (x · u)(x · v) / (1 + c|x|²), and dist_0(x) = asinh(√c |x|) / √c.
    `Manifold` documents the methods; this model adds `compute_mlr`.

    Args:
        dtype: The type that methods compute in and return: float32 or float64.
        c: Stored for you to pass to the methods, as in hyperbolix. No method reads it.

    Example:
        >>> import jax.numpy as jnp
        >>> from hypdist.manifolds import ProperVelocity
        >>> print(f"{ProperVelocity().dist_0(jnp.array([30.0, 40.0]), c=1.0):.3f}")  # asinh 50
        4.605
    """

    compute_mlr = Hyperbolic._mlr

    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        c, x = self._cast(c, x)
        return unit.from_coordinates(lorentz_factor(x, c), jnp.sqrt(c) * x)

    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        c, x = self._cast(c, x)
        return x

    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        c, x, y = self._cast(c, x, y)
        # The translation is a linear map of the hyperboloid's coordinates. Split y there into a tangent
        # vector at the origin, which is transported to x, and γ(y) times the origin, which becomes γ(y) x.
        return self.ptransp_0(y, x, c) + lorentz_factor(y, c) * x

    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        c, x, y = self._cast(c, x, y)
        return 2 / jnp.sqrt(c) * jnp.arcsinh(half_chord(x, y, c))[..., 0]

    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, v, x = self._cast(c, v, x)
        length = jnp.sqrt(c) * self.tangent_norm(v, x, c)[..., None]
        travelled = jnp.minimum(length, MAX_RADIUS)
        return jnp.cosh(travelled) * x + jnp.sinh(travelled) / length * v

    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        c, v = self._cast(c, v)
        return self.tangent_to_unit(v, c).space / jnp.sqrt(c)

    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, y, x = self._cast(c, y, x)
        # D / sinh D · (y − cosh D · x) for D = √c · dist(x, y), in terms of half = sinh(D/2).
        half = half_chord(x, y, c)
        return jnp.arcsinh(half) / (half * jnp.sqrt(1 + half**2)) * (y - x - 2 * half**2 * x)

    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        c, y = self._cast(c, y)
        length = jnp.sqrt(c) * norm(y)
        return jnp.arcsinh(length) / length * y

    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        c, v, x, y = self._cast(c, v, x, y)
        # v + c ⟨y − cosh D · x, v⟩ / (1 + cosh D) · (x + y), for D = √c · dist(x, y).
        excess = 2 * half_chord(x, y, c) ** 2  # cosh D − 1
        towards_y = self.tangent_inner(y - x - excess * x, v, x, c)[..., None]
        return v + c * towards_y / (2 + excess) * (x + y)

    def ptransp_0(self, v: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        c, v, y = self._cast(c, v, y)
        return v + c * dot(y, v) / (1 + lorentz_factor(y, c)) * y

    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, u, v, x = self._cast(c, u, v, x)
        # Transport u and v to the origin, where the metric is a dot product. The formula in the class's
        # docstring subtracts nearly equal terms for a vector along x, and in float32 would leave only
        # rounding error from radius ρ = 8 on.
        gamma = lorentz_factor(x, c)

        def to_origin(w: Array) -> Array:
            return w - c * dot(x, w) / (gamma * (1 + gamma)) * x

        return dot(to_origin(u), to_origin(v))[..., 0]

    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, grad, x = self._cast(c, grad, x)
        return grad + c * dot(x, grad) * x
