"""Arithmetic on the last axis, and the numerical limits that all geometry shares."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError

MIN_NORM = 1e-12
"""Norms are floored here, so that a zero vector has a direction of zero and a finite gradient."""

MAX_RADIUS = 40.0
"""The cap on ρ = √c · distance from the origin. The square of cosh 40 still fits in float32."""


def dot(u: Array, v: Array) -> Array:
    """u · v, keeping a last axis of length 1."""
    products = u * v
    width = products.shape[-1]
    if width in (2, 3):  # XLA fuses plain additions, but would run each reduction as a loop of its own.
        return functools.reduce(jnp.add, jnp.split(products, width, axis=-1))
    return jnp.sum(products, axis=-1, keepdims=True)


def norm(v: Array) -> Array:
    """|v|, at least `MIN_NORM`, keeping a last axis of length 1."""
    return jnp.sqrt(jnp.maximum(dot(v, v), MIN_NORM**2))


def cap_norm(v: Array, limit: ArrayLike) -> Array:
    """v, shortened to `limit` where it is longer."""
    return v * shrinkage(norm(v), limit)


def shrinkage(length: Array, limit: ArrayLike) -> Array:
    """The factor that brings `length` down to `limit`; exactly 1 where it is within it."""
    # The maximum keeps the unused branch from dividing by a tiny length, which could make the gradient NaN.
    return jnp.where(length > limit, limit / jnp.maximum(length, limit), 1)


def as_curvature(c: ArrayLike, dtype: DTypeLike) -> Array:
    """Converts c to a scalar array. Unless it is traced, it must be positive and finite."""
    if np.shape(c) != ():
        raise UsageError(f"c must be one number, not an array of shape {np.shape(c)}")
    if not isinstance(c, jax.core.Tracer) and not 0 < np.asarray(c) < np.inf:
        raise UsageError(f"c must be a positive number (the curvature is -c), not {c}")
    return jnp.asarray(c, dtype)
