"""Isometries between the three hyperbolic models. They act on the last axis, in the type of x."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.manifolds.hyperboloid import with_time
from hypdist.manifolds.poincare import margin
from hypdist.manifolds.proper_velocity import lorentz_factor
from hypdist.manifolds.vectors import as_curvature, dot


def poincare_to_pv(x: Array, c: ArrayLike) -> Array:
    """λ x."""
    return 2 * x / margin(dot(x, x), as_curvature(c, x.dtype))


def pv_to_poincare(x: Array, c: ArrayLike) -> Array:
    """x / (1 + √(1 + c|x|²))."""
    return x / (1 + lorentz_factor(x, as_curvature(c, x.dtype)))


def pv_to_hyperboloid(x: Array, c: ArrayLike) -> Array:
    """(√(1/c + |x|²), x)."""
    return with_time(x, as_curvature(c, x.dtype))


def hyperboloid_to_pv(x: Array, c: ArrayLike) -> Array:
    """The spatial coordinates."""
    return jnp.asarray(x)[..., 1:]


def poincare_to_hyperboloid(x: Array, c: ArrayLike) -> Array:
    """((λ − 1)/√c, λ x)."""
    return pv_to_hyperboloid(poincare_to_pv(x, c), c)


def hyperboloid_to_poincare(x: Array, c: ArrayLike) -> Array:
    """x_s / (1 + √c x₀)."""
    return pv_to_poincare(hyperboloid_to_pv(x, c), c)
