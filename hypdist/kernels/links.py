"""The links and their derivatives, defined once for every backend.

A logit is scale · link(X · W) + offset, where X is a row's point on the unit hyperboloid and W is a class's
vector. Each has a time coordinate and `dim` space coordinates.

The links use only operations that both XLA and Mosaic (Pallas's compiler) support. Each returns its own
derivative, so JAX never differentiates one.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hypdist.kernels import polynomials
from hypdist.manifolds import unit
from hypdist.manifolds.proper_velocity import half_chord
from hypdist.manifolds.vectors import dot, norm

Log = Callable[[Array], Array]


class Link(abc.ABC):
    """The function between a head's product a = X · W and its logit."""

    @abc.abstractmethod
    def __call__(self, a: Array, floor: Array, log: Log = jnp.log) -> tuple[Array, Array]:
        """link(a) and link′(a). `floor` is the least a that the product can resolve."""

    def floor(self, points: unit.Points, rounding: float) -> Array:
        """Each row's `floor`, for products whose relative error is `rounding`.

        By default it is the least X · W for W = (1, −ẑ) with a unit vector ẑ, plus the product's error.
        """
        return points.gap + rounding * norm(points.space)

    def apply(self, a: Array, floor: Array) -> Array:
        """link(a), differentiable."""
        return _apply(self, a, floor)

    def paired(self, points: unit.Points, time: Array, space: Array) -> Array:
        """link(X[i] · W[i]) for each row i and its label's W = (time, space).

        Unlike a tile, it works at full precision and without a floor. It is differentiable.
        """
        a = points.time[..., 0] * time + dot(points.space, space)[..., 0]
        return self.apply(a, jnp.zeros_like(a))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(link: Link, a: Array, floor: Array) -> Array:
    return link(a, floor)[0]


@_apply.defjvp
def _apply_jvp(
    link: Link, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, slope = link(*primals)
    return value, slope * tangents[0]


@dataclasses.dataclass(frozen=True)
class Identity(Link):
    """The Euclidean heads' link."""

    def __call__(self, a: Array, floor: Array, log: Log = jnp.log) -> tuple[Array, Array]:
        return a, jnp.ones_like(a)


@dataclasses.dataclass(frozen=True)
class Logarithm(Link):
    """The Busemann heads' link, for W = (1, −ẑ).

    A floored product keeps the slope at the floor, so a wrong class in line with a point is still repelled.
    """

    def __call__(self, a: Array, floor: Array, log: Log = jnp.log) -> tuple[Array, Array]:
        a = jnp.where(a < floor, floor, a)
        return log(a), 1 / a

    def paired(self, points: unit.Points, time: Array, space: Array) -> Array:
        return jnp.log(unit.horosphere_argument(points, -space)[..., 0])


@dataclasses.dataclass(frozen=True)
class Acosh(Link):
    """The distance head's link: the distance from X to a class's point P, for W = (P.time, −P.space).

    Like `Logarithm`, it keeps its slope at the floor.
    """

    def __call__(self, a: Array, floor: Array, log: Log = jnp.log) -> tuple[Array, Array]:
        a = jnp.where(a < floor, floor, a)
        sinh = jnp.where(a > 1e9, a, jnp.sqrt((a - 1) * (a + 1)))
        return log(a + sinh), 1 / jnp.where(sinh < 1e-12, 1e-12, sinh)

    def floor(self, points: unit.Points, rounding: float) -> Array:
        # The product cancels only for a class near the point, whose W is then as large as X.
        return 1 + rounding * points.time**2

    def paired(self, points: unit.Points, time: Array, space: Array) -> Array:
        return 2 * jnp.arcsinh(half_chord(points.space, -space, jnp.ones((), space.dtype)))[..., 0]


@dataclasses.dataclass(frozen=True)
class Asinh(Link):
    """The hyperplane heads' link: asinh, after a smooth clamp if there is a `clamping_factor`.

    Where |a| exceeds `unit.clamp_limit`, the clamp replaces it by limit − softplus(β (limit − |a|)) / β.
    β is the `smoothing_factor`.
    """

    clamping_factor: float | None = None
    smoothing_factor: float = 50.0

    def __call__(self, a: Array, floor: Array, log: Log = jnp.log) -> tuple[Array, Array]:
        if self.clamping_factor is None:
            return _asinh(a, log)
        limit, beta = unit.clamp_limit(self.clamping_factor, a.dtype), self.smoothing_factor
        beyond = jnp.abs(a) > limit
        decay = jnp.exp(beta * (limit - jnp.abs(a)))
        fits = _clamped_polynomials(limit, beta, float(jnp.finfo(a.dtype).eps))
        if fits is None:
            value, slope = _asinh(jnp.where(beyond, _signed(limit - log(1 + decay) / beta, a), a), log)
            return value, jnp.where(beyond, slope * decay / (1 + decay), slope)
        value, slope = _asinh(a, log)
        centred = decay - 0.5
        return (
            jnp.where(beyond, _signed(polynomials.evaluate(fits[0], centred), a), value),
            jnp.where(beyond, decay * polynomials.evaluate(fits[1], centred), slope),
        )


def _signed(size: Array, like: Array) -> Array:
    return jnp.where(like < 0, -size, size)


def _asinh(a: Array, log: Log) -> tuple[Array, Array]:
    size, square = jnp.abs(a), a * a
    huge = size > 1e9  # The square may overflow, and the 1 beside it is lost anyway.
    hypotenuse = jnp.where(huge, size, jnp.sqrt(square + 1))
    # Near 0 the logarithm has only absolute accuracy, and three terms of the series are exact.
    small = size < float(jnp.finfo(a.dtype).eps) ** (1 / 7)
    value = jnp.where(
        small, a * (1 + square * (square * (3 / 40) - 1 / 6)), _signed(log(size + hypotenuse), a)
    )
    return value, 1 / hypotenuse


@functools.cache
def _clamped_polynomials(limit: float, beta: float, eps: float) -> tuple[tuple[float, ...], ...] | None:
    """Two polynomials that give link(|a|) and link′(a) / decay beyond the clamp's limit.

    Their variable is u = decay − ½, where decay = exp(β (limit − |a|)). In the decay itself they would be
    slow: XLA turns each power of an exponential into another exponential.

    They spare a logarithm and a division. Returns None if short ones do not reach `eps`, as in float64.
    """

    def clamped(u: np.ndarray) -> np.ndarray:
        return limit - np.log(u + 1.5) / beta  # u + 1.5 is 1 + decay.

    value = polynomials.fit(lambda u: np.arcsinh(clamped(u)), -0.5, 0.5, eps * np.arcsinh(limit) / 2)
    slope = polynomials.fit(
        lambda u: 1 / ((u + 1.5) * np.hypot(1, clamped(u))), -0.5, 0.5, eps / np.hypot(1, limit)
    )
    return (value, slope) if value and slope else None
