"""A cheaper step on the Poincaré ball, computed in the subspace of at most three dimensions that it uses."""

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

    The results of such a step are linear combinations of the point, its gradient and its first moment. So
    for each point, this writes those three vectors in an orthonormal basis of their span, runs `step` there,
    and maps the results back. The step's dozen inner products are then of length three, however wide x is.
    Without a first moment there are two vectors, and two coordinates.

    The coordinates come from the Cholesky factor of the vectors' Gram matrix. That is accurate only if the
    metric is the same in every direction, which rules out the hyperboloid: far out, a radial vector's
    coordinates dwarf those of a tangential one of the same length.
    """
    mu, nu = moments
    vectors = [vector.astype(dtype) for vector in (x, grad, mu) if vector is not None]
    factor = _cholesky(vectors)

    def to_coordinates(factor_row: list[Array]) -> Array:
        """Pads one row of the triangular factor with zeros, to an array (coordinates, points)."""
        zeros = [jnp.zeros_like(factor_row[0])] * (len(vectors) - len(factor_row))
        return jnp.stack(factor_row + zeros)

    def from_coordinates(coordinates: Array) -> Array:
        """The full-width vectors that have these coordinates, as weighted sums of `vectors`."""
        # Solves factorᵀ · weights = coordinates by back substitution.
        weights: dict[int, Array] = {}
        for j in reversed(range(len(vectors))):
            known = sum(weight * factor[i][j] for i, weight in weights.items())
            weights[j] = _safe_divide(coordinates[j] - known, factor[j][j])
        weights = lax.optimization_barrier(weights)  # Or XLA would work them out again for every entry.
        return sum(weights[j].reshape(*x.shape[:-1], 1) * vectors[j] for j in weights)  # type: ignore[return-value]

    span_x = to_coordinates(factor[0])
    span_grad = to_coordinates(factor[1])
    span_mu = None if mu is None else to_coordinates(factor[2])
    span_nu = None if nu is None else nu.reshape(1, -1)
    # In all four arrays, axis 1 runs over the points.
    change, (new_mu, new_nu) = jax.vmap(step, in_axes=1, out_axes=1)(span_x, span_grad, (span_mu, span_nu))
    change = from_coordinates(change)
    if new_mu is not None:
        new_mu = from_coordinates(new_mu)
    if nu is not None:
        new_nu = new_nu.reshape(nu.shape)  # type: ignore[union-attr]
    return change, (new_mu, new_nu)


def _cholesky(vectors: list[Array]) -> list[list[Array]]:
    """The Cholesky factor of the vectors' Gram matrix, as a lower triangle of arrays.

    `factor[i][j]`, for j ≤ i, is vector i's coordinate along axis j of the basis that Gram–Schmidt would make
    from the vectors. It is a flat array with one number for each point.
    """
    factor: list[list[Array]] = [[] for _ in vectors]
    for j, i in itertools.combinations_with_replacement(range(len(vectors)), 2):  # Column by column, j ≤ i.
        # The barrier stops XLA from fusing this full-width product into the per-point arithmetic below.
        product = lax.optimization_barrier(dot(vectors[i], vectors[j])).reshape(-1)
        residual = product - sum(a * b for a, b in zip(factor[i], factor[j][:j], strict=True))
        # On the diagonal, `residual` is the squared length of vector i's part outside the earlier vectors'
        # span. A small one may round to 0 or less, which would lose that part, hence the lower bound.
        lower_bound = 4 * jnp.finfo(product.dtype).eps * product
        if i == j:
            factor[i].append(jnp.sqrt(jnp.maximum(residual, lower_bound)))
        else:
            factor[i].append(_safe_divide(residual, factor[j][j]))
    return factor


def _safe_divide(value: Array, length: Array) -> Array:
    """Divides by `length`, and gives 0 where it is 0: nothing lies along a vector of length 0."""
    return jnp.where(length == 0, 0, value / jnp.where(length == 0, 1, length))
