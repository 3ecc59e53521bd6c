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
    # Subtracting the bits of √½ picks the exponent that leaves 1 + f in [√½, √2), where the fit holds.
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1  # x = 2^exponent · (1 + f)
    keep_nan = x - x  # 0 for a finite x. Without it, the bit operations would turn a NaN into a number.
    return (exponent.astype(jnp.float32) * math.log(2) + keep_nan) + (
        f + f * f * evaluate(_log_remainder(), f)
    )


@functools.cache
def _exp2_remainder() -> tuple[float, ...]:
    coefficients = fit(lambda f: np.expm1(f * math.log(2)) / f, -0.5, 0.5, 3e-7)
    assert coefficients is not None
    return coefficients


def exp(x: Array) -> Array:
    """eˣ for x below 88, and 0 for −∞. In float32 it takes half the time of XLA's on a CPU.

    Its relative error is that of rounding x, so it grows only as the result becomes negligible.
    """
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    x = x * (1 / math.log(2))
    x = jnp.where(x < -127, -127, x)
    whole = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    # Adding 1.5 · 2²³ leaves the integer in the lowest bits, without the range checks of a conversion.
    exponent = lax.bitcast_convert_type(whole + 1.5 * 2**23, jnp.int32) << 23
    f = x - whole
    # The result is 2^f · 2^whole, made by adding to the exponent's bits. If it were a multiplication, XLA
    # would hand the whole polynomial to a library fusion, which runs it four times slower.
    mantissa = lax.bitcast_convert_type(1 + f * evaluate(_exp2_remainder(), f), jnp.int32)
    return lax.bitcast_convert_type(mantissa + exponent, jnp.float32)
