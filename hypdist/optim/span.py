"""A step on the ball, taken in three dimensions whatever the ball's."""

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


def in_their_span(
    step: Callable[[Array, Array, Moments], tuple[Array, Moments]],
    dtype: DTypeLike,
    x: Array,
    grad: Array,
    moments: Moments,
) -> tuple[Array, Moments]:
    """`step(x, grad, moments)`, for a step that commutes with rotations.

    Its results lie in the span of the point, its gradient and its first moment. The Cholesky factor of their
    Gram matrix gives them coordinates there, so the step's own dozen inner products are of length three.
    The factor is only as good as the metric is even, which rules out the hyperboloid: far out, a radial
    vector's coordinates dwarf those of a tangential one of the same length.
    """
    mu, nu = moments
    vectors = [vector.astype(dtype) for vector in (x, grad, mu) if vector is not None]
    factor = _cholesky(vectors)

    def in_coordinates(row: list[Array]) -> Array:
        return jnp.stack(row + [jnp.zeros_like(row[0])] * (len(vectors) - len(row)))  # Rows last.

    def restored(coordinates: Array) -> Array:
        weights: dict[int, Array] = {}
        for j in reversed(range(len(vectors))):
            known = sum(weight * factor[i][j] for i, weight in weights.items())
            weights[j] = _over(coordinates[j] - known, factor[j][j])
        weights = lax.optimization_barrier(weights)  # Or XLA would work them out again for every entry.
        return sum(weights[j].reshape(*x.shape[:-1], 1) * vectors[j] for j in weights)  # type: ignore[return-value]

    point, gradient, *moment = map(in_coordinates, factor)
    small = moment[0] if moment else None, None if nu is None else nu.reshape(1, -1)
    change, (new_mu, new_nu) = jax.vmap(step, 1, 1)(point, gradient, small)
    return restored(change), (
        None if new_mu is None else restored(new_mu),
        None if nu is None or new_nu is None else new_nu.reshape(nu.shape),
    )


def _cholesky(vectors: list[Array]) -> list[list[Array]]:
    """Row i has vector i's coordinates along the orthonormal axes that vectors 0 to i give."""
    factor: list[list[Array]] = [[] for _ in vectors]
    for j, i in itertools.combinations_with_replacement(range(len(vectors)), 2):
        product = lax.optimization_barrier(dot(vectors[i], vectors[j])).reshape(-1)
        rest = product - sum(a * b for a, b in zip(factor[i], factor[j][:j], strict=True))
        # A vector in line with the earlier ones still gets an axis, or its part below rounding would be lost.
        least = 4 * jnp.finfo(product.dtype).eps * product
        factor[i].append(jnp.sqrt(jnp.maximum(rest, least)) if i == j else _over(rest, factor[j][j]))
    return factor


def _over(value: Array, length: Array) -> Array:
    """A vector of length 0 has no axis, and nothing lies along it."""
    return jnp.where(length == 0, 0, value / jnp.where(length == 0, 1, length))
