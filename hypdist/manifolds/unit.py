"""The unit hyperboloid X₀² − |X_s|² = 1: the coordinates in which hyperbolic heads compute their logits.

It has curvature −1. X₀ is a point's time coordinate, and X_s holds its spatial coordinates. Every model of
hyperbolic space converts its points to these, with `Hyperbolic.to_unit`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from hypdist.manifolds.vectors import MAX_RADIUS, dot, norm


class Points(NamedTuple):
    """Points of the unit hyperboloid, at distance ρ from the origin along the unit vector u."""

    time: Array  # (..., 1): cosh ρ
    space: Array  # (..., dim): sinh ρ · u
    gap: Array  # (..., 1): e^−ρ, which is time − |space| without the cancellation


def from_coordinates(time: Array, space: Array) -> Points:
    """Makes `Points` from the time (..., 1) and space (..., dim) coordinates of the unit hyperboloid."""
    return Points(time, space, 1 / (time + norm(space)))


def from_tangent(v: Array) -> Points:
    """The points at radius |v|, capped at `MAX_RADIUS`, in the direction of v."""
    length = norm(v)
    radius = jnp.minimum(length, MAX_RADIUS)
    return Points(jnp.cosh(radius), jnp.sinh(radius) * (v / length), jnp.exp(-radius))


def hyperplane(shift: Array) -> tuple[Array, Array]:
    """Returns (−sinh t, cosh t), the coefficients of a hyperplane's normal, for t = `shift`.

    The hyperplane at distance t from the origin along a unit vector ẑ has the normal (−sinh t, cosh t · ẑ).
    The plain dot product of a point X with it is the sinh of X's signed distance from the hyperplane.
    t is clipped to ±`MAX_RADIUS`.
    """
    shift = jnp.clip(shift, -MAX_RADIUS, MAX_RADIUS)
    return -jnp.sinh(shift), jnp.cosh(shift)


def horosphere_argument(points: Points, direction: Array) -> Array:
    """Computes X₀ − X_s · ẑ for the unit vector ẑ = `direction`, keeping a last axis of length 1.

    Its logarithm is the Busemann function, whose level sets are called horospheres.

    The difference cancels when a far point lines up with ẑ. Such points use the equal sum
    e^−ρ + sinh ρ · |u − ẑ|²/2 instead, with ρ and u as in `Points`.
    """
    length = norm(points.space)
    along = dot(points.space, direction)
    # Within 60° of ẑ, and away from the origin, where u is ill defined. Elsewhere little cancels.
    lined_up = along > jnp.maximum(length / 2, 1)
    # u − ẑ. The other points divide by 1, which keeps the gradient of their unused branch finite.
    miss = points.space / jnp.where(lined_up, length, 1) - direction
    return jnp.where(lined_up, points.gap + length * dot(miss, miss) / 2, points.time - along)


def clamp_limit(clamping_factor: float, dtype: DTypeLike) -> float:
    """The cap on the argument of a hyperplane's asinh: clamping_factor · ln(2/ε), for dtype's epsilon ε."""
    return clamping_factor * math.log(2 / float(jnp.finfo(dtype).eps))


def hyperplane_logits(
    points: Points, z: Array, shift: Array, clamping_factor: float | None, smoothing_factor: float
) -> Array:
    """Computes |z| · asinh(clamp(X · normal)) for every point and hyperplane: (..., classes).

    Each class's normal comes from its row of z and its shift, as `hyperplane` describes.

    The optional clamp reproduces that of hyperbolix 1.0.0, which is not continuous. It leaves values within
    ±`clamp_limit` alone. Just past the limit, the magnitude drops by ln 2 / `smoothing_factor`, and from
    there it rises smoothly back toward the limit.
    """
    length = norm(z)
    normal_time, normal_space_length = hyperplane(shift.reshape(-1, 1))  # (classes, 1) each
    normal_space = normal_space_length / length * z  # (classes, dim)
    # a = X · normal, the sinh of each signed distance. `.T[0]` turns (classes, 1) into (classes,).
    a = jnp.matmul(points.space, normal_space.T, precision="highest") + points.time * normal_time.T[0]
    if clamping_factor is not None:
        limit = clamp_limit(clamping_factor, a.dtype)
        bent = limit - jax.nn.softplus(smoothing_factor * (limit - jnp.abs(a))) / smoothing_factor
        a = jnp.where(jnp.abs(a) > limit, jnp.sign(a) * bent, a)
    return length.T[0] * jnp.arcsinh(a)
