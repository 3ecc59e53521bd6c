"""Taking a step on the ball in three dimensions, whatever the dimension of the ball."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from hypdist.manifolds.vectors import dot

Moments = tuple[Array | None, Array | None]
"""A leaf's first and second moment; None for one that the rule does not keep."""


def step_in_span(
    step: Callable[[Array, Array, Moments], tuple[Array, Moments]],
    dtype: DTypeLike,
    x: Array,
    grad: Array,
    moments: Moments,
) -> tuple[Array, Moments]:
    """Computes `step(x, grad, moments)` in three coordinates, for a step that commutes with rotations.

    Its results lie in the span of the point, its gradient and its first moment. The Cholesky factor of their
    Gram matrix gives them coordinates there, so the step's own dozen inner products are of length three.
    The factor is accurate only if the metric is isotropic, which rules out the hyperboloid: far out, a radial
    vector's coordinates dwarf those of a tangential one of the same length.
    """
    mu, nu = moments
    vectors = [vector.astype(dtype) for vector in (x, grad, mu) if vector is not None]
    factor = _cholesky(vectors)

    def to_coordinates(row: list[Array]) -> Array:
        return jnp.stack(row + [jnp.zeros_like(row[0])] * (len(vectors) - len(row)))  # Rows last.

    def from_coordinates(coordinates: Array) -> Array:
        weights: dict[int, Array] = {}
        for j in reversed(range(len(vectors))):
            known = sum(weight * factor[i][j] for i, weight in weights.items())
            weights[j] = _safe_divide(coordinates[j] - known, factor[j][j])
        weights = lax.optimization_barrier(weights)  # Or XLA would work them out again for every entry.
        return sum(weights[j].reshape(*x.shape[:-1], 1) * vectors[j] for j in weights)  # type: ignore[return-value]

    point, gradient, *moment = map(to_coordinates, factor)
    span_mu = moment[0] if moment else None
    span_nu = None if nu is None else nu.reshape(1, -1)
    change, (new_mu, new_nu) = jax.vmap(step, 1, 1)(point, gradient, (span_mu, span_nu))
    change = from_coordinates(change)
    if new_mu is not None:
        new_mu = from_coordinates(new_mu)
    if nu is not None:
        new_nu = new_nu.reshape(nu.shape)  # type: ignore[union-attr]
    return change, (new_mu, new_nu)


def _cholesky(vectors: list[Array]) -> list[list[Array]]:
    """The Cholesky factor of the vectors' Gram matrix, as a lower triangle of arrays.

    Row i has vector i's coordinates along the orthonormal axes that vectors 0 to i give.
    """
    factor: list[list[Array]] = [[] for _ in vectors]
    for j, i in itertools.combinations_with_replacement(range(len(vectors)), 2):
        product = lax.optimization_barrier(dot(vectors[i], vectors[j])).reshape(-1)
        rest = product - sum(a * b for a, b in zip(factor[i], factor[j][:j], strict=True))
        # A vector in line with the earlier ones still gets an axis, or its part below rounding would be lost.
        least = 4 * jnp.finfo(product.dtype).eps * product
        if i == j:
            factor[i].append(jnp.sqrt(jnp.maximum(rest, least)))
        else:
            factor[i].append(_safe_divide(rest, factor[j][j]))
    return factor


def _safe_divide(value: Array, length: Array) -> Array:
    """Divides by `length`, and gives 0 where it is 0: nothing lies along a vector of length 0."""
    return jnp.where(length == 0, 0, value / jnp.where(length == 0, 1, length))
