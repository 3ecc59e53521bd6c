"""Polynomials, fitted while tracing, that stand in for slow float32 functions in the inner loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

MAX_DEGREE = 12


def fit(
    function: Callable[[np.ndarray], np.ndarray], low: float, high: float, tolerance: float
) -> tuple[float, ...] | None:
    """Coefficients, constant first, within about `tolerance` on [low, high]; None if that takes too many."""
    series = Chebyshev.interpolate(function, 63, domain=[low, high]).trim(tolerance)
    if series.degree() > MAX_DEGREE:
        return None
    return tuple(map(float, series.convert(kind=Polynomial).coef))


def evaluate(coefficients: Sequence[float], x: Array) -> Array:
    """Estrin's scheme: its short chains of dependent products run faster than Horner's long one."""
    terms: list[Array | float] = list(coefficients)
    while len(terms) > 1:
        terms = [
            terms[i] + x * terms[i + 1] if i + 1 < len(terms) else terms[i] for i in range(0, len(terms), 2)
        ]
        x = x * x
    return jnp.asarray(terms[0], x.dtype)


@functools.cache
def _log_remainder() -> tuple[float, ...]:
    coefficients = fit(lambda f: (np.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 3e-7)
    assert coefficients is not None
    return coefficients


def log(x: Array) -> Array:
    """ln x for a positive, normal x. In float32 it is as accurate as XLA's, and over twice as fast on a CPU.

    The saving is the handling of zero, negative and subnormal input, which no link produces.
    """
    if x.dtype != jnp.float32:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1  # x = 2^exponent · (1 + f)
    keep_nan = x - x
    return (exponent.astype(jnp.float32) * math.log(2) + keep_nan) + (
        f + f * f * evaluate(_log_remainder(), f)
    )
