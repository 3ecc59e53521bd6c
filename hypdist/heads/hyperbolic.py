"""What the heads that take a manifold share."""

from __future__ import annotations

import functools
import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError, require_choice
from hypdist.heads.base import Head
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.hyperbolix import from_hyperbolix
from hypdist.manifolds.parameters import Curvature, LearnableCurvature, ManifoldParam
from hypdist.manifolds.unit import Points
from hypdist.manifolds.vectors import as_curvature
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL

InputSpace = Literal["manifold", "tangent"]


def tangent_at_origin(manifold: Hyperbolic, v: Array) -> Array:
    """Converts v (..., dim) to a tangent vector at the origin whose length in the manifold's metric is |v|.

    That halves v on the Poincaré ball, and prepends a time coordinate of 0 on the hyperboloid.
    """
    v = v.astype(manifold.dtype) / manifold.origin_stretch
    return jnp.concatenate([jnp.zeros_like(v[..., :1]), v], axis=-1) if manifold.time_entries else v


class HyperbolicHead(Head):
    """A head for points of one hyperbolic model, or for tangent vectors at its origin."""

    model: ClassVar[type[Hyperbolic]] = Hyperbolic  # type: ignore[type-abstract]
    """The manifold class that the head requires. The default accepts any model of hyperbolic space."""
    curvature: Curvature
    """The c of every call. Only heads with points as parameters have it, as a point belongs to one c."""

    def __init__(
        self,
        manifold_module: Hyperbolic,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        input_space: InputSpace = "manifold",
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        manifold_module = from_hyperbolix(manifold_module)
        if not isinstance(manifold_module, self.model):
            if self.model is Hyperbolic:
                wanted = "a hyperbolic manifold"
            else:
                wanted = f"hypdist.manifolds.{self.model.__name__}()"
            raise UsageError(f"{type(self).__name__} needs {wanted}, not {manifold_module!r}")
        require_choice("input_space", input_space, ("manifold", "tangent"))
        super().__init__(in_dim, out_dim, time_entries=manifold_module.time_entries, class_axis=class_axis)
        self.manifold = manifold_module
        self.input_space = input_space
        self.create_parameters(rngs, param_dtype)

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        """Sets the head's parameters as attributes. The constructor calls it last."""
        raise NotImplementedError

    def point_param(self, name: str, draw: Initializer, rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.Param:
        """Creates a `ManifoldParam` with a point for each class, stored in float32 at least."""
        variable = functools.partial(ManifoldParam, manifold=self.manifold, curvature=self.curvature)
        dtype = jnp.promote_types(dtype, jnp.float32)
        return self.class_param(name, draw, (self.in_dim,), rngs, dtype, variable)

    def compute_dtype(self, x: Array) -> DTypeLike:
        return self.manifold.dtype

    def resolve_curvature(self, c: ArrayLike | None) -> ArrayLike:
        """Returns the caller's c, else the head's own `curvature`, else 1. Raises if the first two differ."""
        own = getattr(self, "curvature", None)
        if own is None:
            # A manifold stores a c but never computes with it. Defaulting to 1 would silently ignore it.
            if c is None and self.manifold.c != 1:
                raise UsageError(
                    f"a manifold only keeps its c={self.manifold.c}, and computes with the c of each call; "
                    "pass c= to each call, and to lift"
                )
            return super().resolve_curvature(c)
        if c is None:
            if isinstance(own, int | float) and own == 1 and self.manifold.c != 1:
                raise UsageError(
                    f"the manifold has c={self.manifold.c} and this head the curvature 1; build the head "
                    f"with curvature={self.manifold.c}"
                )
            # The constructor replaces a lambda with the `LearnableCurvature` that it reads, if `follow` finds
            # one. Any other callable may read a model that jit does not trace, and so give an outdated c.
            if callable(own) and not isinstance(own, LearnableCurvature):
                raise UsageError(
                    "this head cannot follow its curvature callable; pass c= in each call, or create a "
                    "LearnableCurvature before the head and pass it as curvature="
                )
            return own() if callable(own) else own
        if not isinstance(c, jax.core.Tracer):  # A traced c has no value to compare.
            as_curvature(c, jnp.float32)  # Raises unless c is one positive number.
            value = own() if callable(own) else own
            if isinstance(value, jax.core.Tracer):
                raise UsageError(f"c={c} is fixed, but this head's curvature is learned; leave c out")
            if not math.isclose(float(c), float(value), rel_tol=1e-6):  # type: ignore[arg-type]
                raise UsageError(
                    f"c={c} disagrees with this head's curvature {float(value):g}; "
                    f"leave c out, or build the head with curvature={c}"
                )
        return c

    def points(self, x: Array, c: Array) -> Points:
        if self.input_space == "tangent":
            return self.manifold.tangent_to_unit(x, c)
        return self.manifold.to_unit(x, c)

    def from_activations(self, v: Array, c: Array) -> Array:
        v = tangent_at_origin(self.manifold, v)
        return v if self.input_space == "tangent" else self.manifold.expmap_0(v, c)
