"""What every manifold offers."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError
from hypdist.manifolds import unit
from hypdist.manifolds.vectors import MIN_NORM, as_curvature

_SPELLINGS = {
    "proj_batch": "proj, which takes a batch",
    "create_origin": "origin_like(x, c)",
    "sqdist": "dist, squared",
    "is_in_tangent_space": "tangent_proj, and compare",
}


@dataclasses.dataclass(frozen=True)
class Manifold(abc.ABC):
    """A space of constant curvature −c, computed in `dtype`.

    Methods act on the last axis and broadcast over the others, so they take one point, a batch or a
    sharded table, and keep its sharding. x and y are points; u and v are tangent vectors at x, or at
    the origin in the methods that end in `_0`. Scalar results drop the last axis.
    """

    dtype: DTypeLike = jnp.float32
    c: float = dataclasses.field(default=1.0, kw_only=True)
    """Only kept, as in hyperbolix, for you to pass to the methods."""

    # hyperbolix's choices of a formula for the distance. Ours has one, and ignores `version_idx`.
    VERSION_DEFAULT = VERSION_SMOOTHENED = VERSION_MOBIUS_DIRECT = VERSION_MOBIUS = VERSION_METRIC_TENSOR = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        if self.dtype not in (jnp.float32, jnp.float64):
            raise UsageError(
                f"a manifold computes in float32 or float64, not {self.dtype}; "
                "for narrow products pass precision='bfloat16' to the loss"
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            remedy = _SPELLINGS.get(
                name, "hyperbolix's own manifold, which our heads and optimizers take too"
            )
            raise AttributeError(f"hypdist's {type(self).__name__} has no {name}; use {remedy}")

    def _cast(self, c: ArrayLike, *arrays: ArrayLike) -> tuple[Array, ...]:
        return as_curvature(c, self.dtype), *(jnp.asarray(array, self.dtype) for array in arrays)

    @abc.abstractmethod
    def proj(self, x: ArrayLike, c: ArrayLike) -> Array:
        """x, moved onto the manifold."""

    @abc.abstractmethod
    def addition(self, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """x ⊕ y: y, moved by the translation that takes the origin to x."""

    @abc.abstractmethod
    def dist(self, x: ArrayLike, y: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        """The length of the geodesic from x to y."""

    @abc.abstractmethod
    def expmap(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """Where the geodesic that leaves x with velocity v is after unit time."""

    @abc.abstractmethod
    def expmap_0(self, v: ArrayLike, c: ArrayLike) -> Array:
        """`expmap` from the origin."""

    @abc.abstractmethod
    def logmap(self, y: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The velocity at x that `expmap` takes to y."""

    @abc.abstractmethod
    def logmap_0(self, y: ArrayLike, c: ArrayLike) -> Array:
        """`logmap` from the origin."""

    @abc.abstractmethod
    def ptransp(self, v: ArrayLike, x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """v, carried in parallel along the geodesic from x to y."""

    @abc.abstractmethod
    def tangent_inner(self, u: ArrayLike, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The metric ⟨u, v⟩ at x."""

    @abc.abstractmethod
    def egrad2rgrad(self, grad: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The Riemannian gradient at x of a function whose gradient in coordinates is `grad`."""

    def origin_like(self, x: ArrayLike, c: ArrayLike) -> Array:
        """The origin, with the shape and sharding of x."""
        return self.proj(jnp.zeros_like(x), c)

    def scalar_mul(self, r: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """r ⊗ x: the point r times as far from the origin. r is one number, or one a point."""
        c, r, x = self._cast(c, r, x)
        return self.expmap_0((r if r.ndim == x.ndim else r[..., None]) * self.logmap_0(x, c), c)

    def dist_0(self, x: ArrayLike, c: ArrayLike, version_idx: int = 0) -> Array:
        """The distance from the origin."""
        return self.tangent_norm(self.logmap_0(x, c), self.origin_like(x, c), c)

    def retraction(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """proj(x + v), which equals `expmap` to first order."""
        c, v, x = self._cast(c, v, x)
        return self.proj(x + v, c)

    def ptransp_0(self, v: ArrayLike, y: ArrayLike, c: ArrayLike) -> Array:
        """`ptransp` from the origin."""
        return self.ptransp(v, self.origin_like(y, c), y, c)

    def tangent_norm(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """√⟨v, v⟩ at x."""
        return jnp.sqrt(jnp.maximum(self.tangent_inner(v, v, x, c), MIN_NORM**2))

    def tangent_proj(self, v: ArrayLike, x: ArrayLike, c: ArrayLike) -> Array:
        """The part of v that is tangent at x."""
        return self._cast(c, v)[1]

    def is_in_manifold(self, x: ArrayLike, c: ArrayLike) -> Array:
        """Whether x is a point of the manifold, up to rounding."""
        return jnp.all(jnp.isfinite(self._cast(c, x)[1]), axis=-1)


class Hyperbolic(Manifold):
    """A model of hyperbolic space: a manifold whose points the heads can score."""

    time_entries: ClassVar[int] = 0
    """How many leading coordinates are not spatial."""

    origin_stretch: ClassVar[float] = 1.0
    """The length in the metric of a tangent vector at the origin whose Euclidean length is 1."""

    @abc.abstractmethod
    def to_unit(self, x: ArrayLike, c: ArrayLike) -> unit.Points:
        """x on the unit hyperboloid."""

    def tangent_to_unit(self, v: ArrayLike, c: ArrayLike) -> unit.Points:
        """`expmap_0(v)` on the unit hyperboloid. It skips the ball, which float32 saturates near ρ = 12."""
        c, v = self._cast(c, v)
        return unit.from_tangent(self.origin_stretch * jnp.sqrt(c) * v[..., self.time_entries :])

    def _mlr(
        self,
        x: ArrayLike,
        z: ArrayLike,
        r: ArrayLike,
        c: ArrayLike,
        clamping_factor: float | None = None,
        smoothing_factor: float = 50.0,
    ) -> Array:
        """Dense logits (..., classes) for normals z (classes, dim) and biases r (classes, 1).

        Each is the signed distance from x to the hyperplane, times the length of z in the metric.
        """
        c, z, r = self._cast(c, z, r)
        s = jnp.sqrt(c)
        shift = self.origin_stretch * s * r
        logits = unit.hyperplane_logits(self.to_unit(x, c), z, shift, clamping_factor, smoothing_factor)
        return self.origin_stretch / s * logits

    def _busemann(self, x: ArrayLike, v: ArrayLike, c: ArrayLike) -> Array:
        """The Busemann function of the ideal point in the unit spatial direction v; 0 at the origin."""
        c, v = self._cast(c, v)
        return jnp.log(unit.horosphere_argument(self.to_unit(x, c), v))[..., 0] / jnp.sqrt(c)
