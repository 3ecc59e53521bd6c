"""Parameters that live on a manifold, and the curvature that they may share with a model."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, NoReturn

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError
from hypdist.manifolds.base import Manifold
from hypdist.manifolds.euclidean import Euclidean
from hypdist.manifolds.hyperbolix import from_hyperbolix, register_with_hyperbolix
from hypdist.manifolds.vectors import as_curvature

Curvature = float | Callable[[], ArrayLike]

_calls: contextvars.ContextVar[list[tuple[LearnableCurvature, Array]]] = contextvars.ContextVar("calls")
"""While `follow` runs a callable: each `LearnableCurvature` that it called, with the value that it got."""


class LearnedTag:
    """A marker that links a `LearnableCurvature` to the `ManifoldParam`s that use it.

    The curvature's parameter and the points hold the same tag object in their metadata, which survives nnx
    transforms. An optimizer finds the points' curvature by comparing tags with `is`.

    Under `==` all tags are equal. Metadata is part of a pytree's structure, so otherwise two models built
    alike would have different structures.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedTag)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "learned"

    def __call__(self) -> NoReturn:
        """Raises an error for hyperbolix's optimizers, which call a parameter's `curvature` to get c."""
        raise UsageError(
            "only hypdist's optimizers can follow its LearnableCurvature; use hypdist.riemannian_adam"
        )


class LearnableCurvature(nnx.Module):
    """A curvature that is trained with the model. Calling it gives c = exp(raw), which is always positive.

    Pass the module as `curvature=` to a `ManifoldParam`, or to a head whose parameters are points. The
    Riemannian optimizers then rescale those points when c changes. Other heads take its value as `c=`.

    Args:
        init_c: The initial c. The curvature is −c.
        param_dtype: The type that `raw` is stored in.
        **hyperbolix: Accepts hyperbolix's `parameterization="log"`, `c_min=None` and `c_max=None`, which
            describe what this module does anyway.

    Attributes:
        raw: The parameter ln c, a scalar. The Riemannian optimizers give it no weight decay.

    Raises:
        ValueError: If `init_c` is not positive.
        TypeError: For any other keyword, or other values of those three.

    Example:
        >>> import hypdist
        >>> curvature = hypdist.LearnableCurvature(0.5)
        >>> print(f"{curvature():.3f} {curvature.raw[...]:.3f}")
        0.500 -0.693
    """

    def __init__(
        self, init_c: float = 1.0, *, param_dtype: DTypeLike = jnp.float32, **hyperbolix: object
    ) -> None:
        for name, value in hyperbolix.items():
            if (name, value) not in (("parameterization", "log"), ("c_min", None), ("c_max", None)):
                raise TypeError(
                    f"{name}={value!r}: hypdist's is LearnableCurvature(init_c), a logarithm with no bounds"
                )
        self.raw = nnx.Param(jnp.log(as_curvature(init_c, param_dtype)), learned_tag=LearnedTag())

    def __call__(self) -> Array:
        """Returns c = exp(raw), a scalar array."""
        c = jnp.exp(self.raw[...])
        _calls.get([]).append((self, c))  # Recorded for `follow`. Outside it, the list is thrown away.
        return c


def follow(curvature: Curvature) -> Curvature:
    """Replaces a callable such as `lambda: model.curvature()` with the `LearnableCurvature` that it reads.

    A lambda keeps reading the model that it closed over, not the copy that `nnx.jit` traces, so
    calling it there would give a stale constant. The module itself is traced with the model.

    To find the module, this runs the callable once and sees whether its result is the very array that a
    `LearnableCurvature` returned. If not, the callable is returned as it is. A number is checked, and
    returned as a float.
    """
    if not callable(curvature):
        as_curvature(curvature, jnp.float32)  # Raises unless it is one positive number.
        return float(curvature)
    calls: list[tuple[LearnableCurvature, Array]] = []
    token = _calls.set(calls)
    try:
        value = curvature()
    except (AttributeError, NameError):  # It names a model that is still being built.
        return curvature
    finally:
        _calls.reset(token)
    return next((module for module, c in calls if c is value), curvature)


def curvature_tag(curvature: Curvature | LearnedTag) -> Curvature | LearnedTag:
    """Converts a curvature to the static form that a `ManifoldParam` keeps as metadata.

    That is a `LearnedTag` for a learned curvature, and a float for a fixed one. A callable that `follow`
    cannot resolve is kept: the optimizer tries it again, and raises an error if that fails too.
    """
    if isinstance(curvature, LearnedTag):
        return curvature
    followed = follow(curvature)
    return followed.raw.get_metadata("learned_tag") if isinstance(followed, LearnableCurvature) else followed


class _EqualToParam(type(nnx.Param)):  # type: ignore[misc]
    """The metaclass of a variable that belongs in Linen's collection "params".

    Flax's bridge files a variable under the first registered type that its own type equals, and registers
    only one type for each collection. Any other subclass of `nnx.Param` gets a collection of its own, which
    a loop that trains "params" silently leaves as it is.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is nnx.Param

    __hash__ = type.__hash__  # As a key, it stays apart from `nnx.Param`.


class ManifoldParam(nnx.Param, metaclass=_EqualToParam):
    """An `nnx.Param` whose rows are points of a manifold. The Riemannian optimizers keep them on it.

    Through `nnx.bridge.to_linen` it is in the collection "params", with the other parameters.

    Args:
        value: The points, (..., width), in float32 or wider. They are stored as given, without projection.
        manifold: A `Poincare`, `Hyperboloid`, `ProperVelocity` or `Euclidean`, hypdist's or hyperbolix's.
        curvature: The manifold's c: a number, a `LearnableCurvature`, or a lambda that returns the value
            of one.
        **metadata: As for `nnx.Param`, such as `out_sharding=("model", None)`.

    Raises:
        ValueError: If `value` is bfloat16 or float16, `manifold` is none of those, or c is not positive.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> ball = hypdist.manifolds.Poincare()
        >>> points = hypdist.ManifoldParam(jnp.zeros((10, 2)), manifold=ball, curvature=0.5)
        >>> points.shape, points.curvature
        ((10, 2), 0.5)
    """

    def __init__(self, value: Array, *, manifold: Manifold, curvature: Curvature, **metadata: Any) -> None:
        register_with_hyperbolix(ManifoldParam)
        manifold = from_hyperbolix(manifold)
        if not isinstance(manifold, Manifold):
            raise UsageError(f"manifold must be a hypdist manifold such as Poincare(), not {manifold!r}")
        if getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16):
            raise UsageError(f"{value.dtype} cannot keep a point on a manifold; store it in float32")
        # Flat space has c = 0, whatever was passed.
        tag = 0.0 if isinstance(manifold, Euclidean) else curvature_tag(curvature)
        super().__init__(value, manifold=manifold, curvature=tag, **metadata)
