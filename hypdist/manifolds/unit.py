"""The unit hyperboloid X₀² − |X_s|² = 1, where every model's points meet every head's classes."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from hypdist.manifolds.vectors import MAX_RADIUS, dot, norm


class Points(NamedTuple):
    """Points at radius ρ in direction u."""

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
    """Returns (−sinh t, cosh t) for the shift t, capped at `MAX_RADIUS`.

    The hyperplane at distance t along a unit vector ẑ has the normal (−sinh t, cosh t · ẑ).
    """
    shift = jnp.clip(shift, -MAX_RADIUS, MAX_RADIUS)
    return -jnp.sinh(shift), jnp.cosh(shift)


def horosphere_argument(points: Points, direction: Array) -> Array:
    """X₀ − X_s · ẑ for a unit vector ẑ; its logarithm is the Busemann function.

    The difference cancels when a far point lines up with ẑ. There it is e^−ρ + sinh ρ · |u − ẑ|²/2.
    """
    length = norm(points.space)
    along = dot(points.space, direction)
    lined_up = along > jnp.maximum(length / 2, 1)
    miss = points.space / jnp.where(lined_up, length, 1) - direction
    return jnp.where(lined_up, points.gap + length * dot(miss, miss) / 2, points.time - along)


def clamp_limit(clamping_factor: float, dtype: DTypeLike) -> float:
    """The size at which the clamp sets in: clamping_factor · ln(2/ε), for the type's epsilon ε."""
    return clamping_factor * math.log(2 / float(jnp.finfo(dtype).eps))


def hyperplane_logits(
    points: Points, z: Array, shift: Array, clamping_factor: float | None, smoothing_factor: float
) -> Array:
    """Computes |z| · asinh(clamp(X · normal)) for every point and hyperplane: (..., classes)."""
    length = norm(z)
    time, stretch = hyperplane(shift.reshape(-1, 1))
    a = jnp.matmul(points.space, (stretch / length * z).T, precision="highest") + points.time * time.T[0]
    if clamping_factor is not None:
        limit = clamp_limit(clamping_factor, a.dtype)
        bent = limit - jax.nn.softplus(smoothing_factor * (limit - jnp.abs(a))) / smoothing_factor
        a = jnp.where(jnp.abs(a) > limit, jnp.sign(a) * bent, a)
    return length.T[0] * jnp.arcsinh(a)
