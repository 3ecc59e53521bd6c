"""Flat space."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.manifolds.base import Manifold
from hypdist.manifolds.vectors import dot, norm


class Euclidean(Manifold):
    """Flat space ℝᵈ, with the methods of the hyperbolic models. They ignore their c, which may be 0.

    `Manifold` documents the methods.

    Args:
        dtype: The type that methods compute in and return: float32 or float64.
        c: Stored as in hyperbolix. No method reads it.

    Example:
        >>> import jax.numpy as jnp
        >>> from hypdist.manifolds import Euclidean
        >>> float(Euclidean().dist(jnp.zeros(2), jnp.array([3.0, 4.0]), c=0.0))
        5.0
    """

    def _cast(self, c: ArrayLike, *arrays: ArrayLike) -> tuple[Array, ...]:
        # c is unused and may be 0, which the base class would reject, so 1 stands in for it.
        return super()._cast(1.0, *arrays)

    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        # This only casts to the compute type, and the methods below call it for that, on vectors too.
        return jnp.asarray(x, self.dtype)

    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(x, c) + self.proj(y, c)

    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        return norm(self.logmap(y, x, c))[..., 0]

    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self.addition(x, v, c)

    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(v, c)

    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(y, c) - self.proj(x, c)

    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(y, c)

    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(v, c)

    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return dot(self.proj(u, c), self.proj(v, c))[..., 0]

    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        return self.proj(grad, c)
