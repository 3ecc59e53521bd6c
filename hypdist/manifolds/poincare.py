"""The Poincaré ball."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.manifolds import unit
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.vectors import cap_norm, dot, norm


def max_norm(c: Array) -> Array:
    """The largest norm that `proj` lets through: 1/√c − ε^0.75, for the machine epsilon ε of c's type.

    Much closer to the boundary, 1 − c|x|² would be only rounding error. In a ball of radius over 10, the
    gap grows with the radius, or it would itself be rounded away.
    """
    radius = 1 / jnp.sqrt(c)
    return radius - float(jnp.finfo(c.dtype).eps) ** 0.75 * jnp.maximum(1, radius / 10)


def margin(squared_norm: Array, c: ArrayLike) -> Array:
    """Computes 1 − c|x|² from |x|², kept positive against rounding at the boundary."""
    return jnp.maximum(1 - c * squared_norm, jnp.finfo(squared_norm.dtype).eps)


def _mobius_add(x: Array, y: Array, c: Array) -> Array:
    """Möbius addition x ⊕ y, without projection.

    The usual formula is rearranged in terms of x + y, so that nothing cancels when y is near −x. With
    m(x) = 1 − c|x|², which is `margin`:

        x ⊕ y = (m(x) (x + y) + c|x + y|² x) / (m(x) m(y) + c|x + y|²)
    """
    total = x + y
    margin_x = margin(dot(x, x), c)
    c_total_squared = c * dot(total, total)
    return (margin_x * total + c_total_squared * x) / (margin_x * margin(dot(y, y), c) + c_total_squared)


class Poincare(Hyperbolic):
    """The Poincaré ball: the points |x| < 1/√c, with the metric λ² u · v, where λ = 2 / (1 − c|x|²).

        dist(x, y) = 2/√c · asinh(√c |x − y| / √((1 − c|x|²)(1 − c|y|²)))

    Points are kept just inside the boundary. At c = 1 that limits their distance from the origin to 12.6 in
    float32 and 27.7 in float64. `Manifold` documents the methods; the ball adds `conformal_factor`,
    `compute_mlr_pp` and `busemann`.

    Args:
        dtype: The type that methods compute in and return: float32 or float64.
        c: Stored for you to pass to the methods, as in hyperbolix. No method reads it.

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from hypdist.manifolds import Poincare
        >>> ball = Poincare()
        >>> x = ball.expmap_0(jnp.array([1.0, 0.0]), c=1.0)
        >>> print(np.asarray(x).round(3))  # (tanh 1, 0)
        [0.762 0.   ]
        >>> print(f"{ball.dist_0(x, c=1.0):.3f}")  # λ is 2 at the origin.
        2.000
    """

    origin_stretch = 2.0

    compute_mlr_pp = Hyperbolic._mlr  # "pp" is the ++ of HNN++ (Shimizu et al. 2020).
    busemann = Hyperbolic._busemann

    def conformal_factor(self, x: ArrayLike, c: ArrayLike) -> Array:
        """Computes λ = 2 / (1 − c|x|²), the factor by which the metric stretches lengths at x.

        Args:
            x: Points, (..., dim).
            c: The curvature is −c.

        Returns:
            The factors, (..., 1).
        """
        c, x = self._cast(c, x)
        return 2 / margin(dot(x, x), c)

    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        c, x = self._cast(c, self.proj(x, c))
        factor = self.conformal_factor(x, c)
        return unit.from_coordinates(factor - 1, jnp.sqrt(c) * factor * x)

    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        c, x = self._cast(c, x)
        return cap_norm(x, max_norm(c))

    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        c, x, y = self._cast(c, x, y)
        return self.proj(_mobius_add(x, y, c), c)

    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        c, x, y = self._cast(c, x, y)
        # sinh(√c · distance / 2), from the formula in the class's docstring.
        half_chord = norm(x - y) * jnp.sqrt(c / (margin(dot(x, x), c) * margin(dot(y, y), c)))
        return 2 / jnp.sqrt(c) * jnp.arcsinh(half_chord)[..., 0]

    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, v, x = self._cast(c, v, x)
        return self.addition(x, self.expmap_0(self.conformal_factor(x, c) / 2 * v, c), c)

    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        c, v = self._cast(c, v)
        length = norm(v)
        point_norm = jnp.minimum(jnp.tanh(jnp.sqrt(c) * length) / jnp.sqrt(c), max_norm(c))
        return point_norm / length * v

    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, y, x = self._cast(c, y, x)
        # The result has the direction of −x ⊕ y, and the Euclidean length dist(x, y) / λ(x). The usual
        # formula gets the distance from |−x ⊕ y|, which rounds to the ball's boundary when x and y are far
        # apart, so this calls `dist` instead.
        step = y - x
        length = norm(step)
        margin_x = margin(dot(x, x), c)
        heading = margin_x * step - c * length**2 * x  # The numerator of −x ⊕ y; see `_mobius_add`.
        # This equals |heading|, but has `length` as a factor, as `dist` does near y = x. At y = x, `norm`
        # gives `MIN_NORM` for `length`, not 0. That divides out of their ratio, so the derivative is right.
        heading_length = length * jnp.sqrt(margin_x * margin(dot(y, y), c) + c * length**2)
        return margin_x / 2 * self.dist(x, y, c)[..., None] / heading_length * heading

    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        return self.logmap(y, jnp.zeros_like(y), c)

    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        c, v, x, y = self._cast(c, v, x, y)
        # Transport rotates v in the plane of x and y, and scales it by λ(x) / λ(y). The rotation, known as
        # the gyration gyr[y, −x], is
        #     (pI + Ω)(pI − Ω)⁻¹ = I + 2 (pΩ + Ω²) / d,
        # with the matrix Ω = c (x yᵀ − y xᵀ), and the numbers p = 1 − c x·y and
        # d = (1 − c|x|²)(1 − c|y|²) + c|y − x|². It is expanded in x and y − x, so that rounding does not
        # change v's length on a short step near the boundary.
        step = y - x
        # Dot products, named by their factors; s is `step`.
        xx, xs, ss = dot(x, x), dot(x, step), dot(step, step)
        xv, sv = dot(x, v), dot(step, v)
        margin_x, margin_y = margin(xx, c), margin(dot(y, y), c)
        p = margin_x - c * xs
        # (pΩ + Ω²) v = c (along_x · x − along_step · step)
        along_x = p * sv + c * (xs * sv - ss * xv)
        along_step = p * xv + c * (xx * sv - xs * xv)
        weight = 2 * c / (margin_x * margin_y + c * ss)  # 2c / d
        return margin_y / margin_x * (v + weight * along_x * x - weight * along_step * step)

    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, u, v = self._cast(c, u, v)
        return (self.conformal_factor(x, c) ** 2 * dot(u, v))[..., 0]

    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        c, grad = self._cast(c, grad)
        return grad * self.conformal_factor(x, c) ** -2

    def is_in_manifold(self, x: ArrayLike, c: ArrayLike) -> Array:
        c, x = self._cast(c, x)
        return c * dot(x, x)[..., 0] < 1
