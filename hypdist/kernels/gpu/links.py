"""The links of `hypdist.kernels.links`, respelled for a GPU's special function units.

Those units give log₂, 2ˣ and 1/√x, each at the cost of eight plain instructions. So these forms leave a
logarithm in base 2, never divide, and have absolute rather than relative accuracy near 0, which is all that a
logit needs. Any other link runs as it is defined.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.links import Acosh, Asinh, Link, Logarithm

LN2, LOG2E = math.log(2), 1 / math.log(2)

_SHRINK = 2.0**-51
"""A factor on a product before it is squared, which keeps the square of any up to 10³⁴ within float32."""


@dataclasses.dataclass(frozen=True)
class Linked:
    """A tile of products, after the link."""

    value: Array
    """link(a), in the spelling's `unit`."""
    slope: Array
    """link′(a), in its `slope_unit`."""

    def exp(self, x: Array, factor: Array | float = 1.0) -> tuple[Array, Array]:
        """factor · eˣ, and the same times the slope."""
        power = jnp.exp2(x * LOG2E) * factor
        return power, power * self.slope


@dataclasses.dataclass(frozen=True)
class _LinkedByLogarithm(Linked):
    """The result of the `Logarithm` link. It also keeps the floored product a, as `argument`."""

    argument: Array

    def exp(self, x: Array, factor: Array | float = 1.0) -> tuple[Array, Array]:
        # The slope is 2^−value, so one exponential gives both results.
        sloped = jnp.exp2(x * LOG2E - self.value) * factor
        return sloped * self.argument, sloped


class Spelling(NamedTuple):
    """A link's fast form, which leaves constant factors out of its value and slope, to be applied later."""

    apply: Callable[[Array, Array], Linked]
    """Takes the products and their floors."""
    unit: float = 1.0
    """link(a) = unit · value. A launch folds it into each class's scale."""
    slope_unit: float = 1.0
    """link′(a) = slope_unit · slope. It is applied to the finished sums."""


def spelling(link: Link) -> Spelling:
    if link == Logarithm():
        return Spelling(_logarithm, LN2)
    if link == Acosh():
        return Spelling(_acosh, LN2, _SHRINK)
    if type(link) is Asinh and link.clamping_factor is None:
        return Spelling(_asinh, LN2, _SHRINK)
    return Spelling(lambda a, floor: Linked(*link(a, floor)))


def _logarithm(a: Array, floor: Array) -> Linked:
    a = jnp.maximum(a, floor)
    value = jnp.log2(a)
    return _LinkedByLogarithm(value, jnp.exp2(-value), a)


def _acosh(a: Array, floor: Array) -> Linked:
    a = jnp.maximum(a, floor)
    shrunk = a * _SHRINK
    return _log_of_sum_with_root(a, shrunk * shrunk - _SHRINK**2)


def _asinh(a: Array, floor: Array) -> Linked:
    shrunk = a * _SHRINK
    size = _log_of_sum_with_root(jnp.abs(a), shrunk * shrunk + _SHRINK**2)
    # asinh is odd, so give the value the sign bit of a.
    sign = lax.bitcast_convert_type(a, jnp.int32) & jnp.int32(-(2**31))
    value = lax.bitcast_convert_type(size.value, jnp.int32) ^ sign
    return Linked(lax.bitcast_convert_type(value, jnp.float32), size.slope)


def _log_of_sum_with_root(a: Array, shrunk_square: Array) -> Linked:
    """log₂(a + r) and the slope 1/(r · _SHRINK), where r is √(a² − 1) for acosh and √(a² + 1) for asinh.

    `shrunk_square` is (r · _SHRINK)². One reciprocal square root gives both r and the slope.
    """
    inverse = lax.rsqrt(shrunk_square)
    return Linked(jnp.log2(shrunk_square * inverse * (1 / _SHRINK) + a), inverse)


def soft_cap(z: Array, cap: float) -> tuple[Array, Array]:
    """cap · tanh(z / cap) and its derivative.

    The units' own tanh is good to only 11 bits, so this uses tanh(u) = 1 − 2 / (1 + e²ᵘ). That cancels near
    0, and the cap would magnify the error, so a small u takes the series.
    """
    root = lax.rsqrt(1 + jnp.exp2(z * (2 * LOG2E / cap)))
    u = z * (1 / cap)
    square = u * u
    series = u + u * square * (square * (2 / 15) - 1 / 3)
    tanh = jnp.where(square < 1 / 64, series, 1 - 2 * root * root)
    return cap * tanh, 1 - tanh * tanh
