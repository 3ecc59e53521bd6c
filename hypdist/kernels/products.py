"""Matrix products at each precision. Tensor cores take a float32 as a sum of bfloat16 terms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from hypdist.choices import Precision

TERMS: dict[Precision, int] = {"bfloat16": 1, "bfloat16x3": 2, "highest": 3}
"""How many bfloat16 terms stand for an operand. Three hold all of a float32."""


def rounding(precision: Precision, dtype: DTypeLike) -> float:
    """A product's error, relative to the lengths of its operands."""
    return {"bfloat16": 2**-8, "bfloat16x3": 2**-15}.get(precision, 2 * float(jnp.finfo(dtype).eps))


def split(x: Array, count: int) -> list[Array]:
    """bfloat16 terms that add up to x, the largest first."""
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    # Rounds to bfloat16 by adding half a unit in its last place and clearing the low 16 bits. XLA may drop a
    # conversion to bfloat16 and back, and Pallas kernels cannot use `lax.reduce_precision`.
    x = x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    lead = lax.bitcast_convert_type((bits + 2**15) & -(2**16), jnp.float32)
    return [lead.astype(jnp.bfloat16), *split(x - lead, count - 1)]


def pairs(count: int) -> list[tuple[int, int]]:
    """The indices (i, j) of the terms of two operands that are worth multiplying, the smallest product first.

    Each term is about 2⁻⁸ of the one before, so products with i + j ≥ `count` are below the split's error.
    """
    return [(i, order - i) for order in reversed(range(count)) for i in range(order + 1)]


def with_time(space: Array, time: Array, precision: Precision) -> Array:
    """Appends `time` to `space` as columns, so that one matrix product covers both.

    Below the precision "highest", `time` takes three columns of bfloat16 terms, so that the product does not
    round it. Columns of zeros then make a row's length a multiple of 16 bytes, as tensor cores need.
    """
    columns = [time] if precision == "highest" else split(time, TERMS["highest"])
    both = jnp.hstack([space, jnp.stack(columns, axis=1).astype(space.dtype)])
    return jnp.pad(both, [(0, 0), (0, -both.shape[1] % 8)])


def time_and_space(product: Array, dim: int) -> tuple[Array, Array]:
    """Takes a product with `with_time`'s matrix apart."""
    return product[:, dim:].sum(axis=1), product[:, :dim]


def _dot(
    left: Array, right: Array, contract: tuple[int, int], precision: lax.Precision, dtype: DTypeLike
) -> Array:
    axes = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(left, right, axes, precision, preferred_element_type=dtype)


def product_of_terms(
    left: Sequence[Array], right: Sequence[Array], contract: tuple[int, int], dtype: DTypeLike
) -> Array:
    parts = (_dot(left[i], right[j], contract, lax.Precision.DEFAULT, dtype) for i, j in pairs(len(left)))
    return functools.reduce(jnp.add, parts)


def product(
    left: Array, right: Array, contract: tuple[int, int], precision: Precision, dtype: DTypeLike
) -> Array:
    """Contracts one axis of each, and accumulates in `dtype`."""
    if precision == "highest":
        return _dot(left, right, contract, lax.Precision.HIGHEST, dtype)
    return product_of_terms(split(left, TERMS[precision]), split(right, TERMS[precision]), contract, dtype)
