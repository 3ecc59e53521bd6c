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
from hypdist.manifolds.hyperbolix import as_ours, be_recognised
from hypdist.manifolds.vectors import as_curvature

Curvature = float | Callable[[], ArrayLike]

_calls: contextvars.ContextVar[list[tuple[LearnableCurvature, Array]]] = contextvars.ContextVar("calls")


class LearnedTag:
    """Metadata that a learned curvature shares with its points, and that survives nnx transforms.

    Tags are matched with `is`. All compare equal, so two models built alike have one tree structure.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedTag)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "learned"

    def __call__(self) -> NoReturn:
        """As hyperbolix's optimizers would, for the value."""
        raise UsageError(
            "only hypdist's optimizers can follow its LearnableCurvature; use hypdist.riemannian_adam"
        )


class LearnableCurvature(nnx.Module):
    """A trained curvature: calling it gives c = exp(raw), which is always positive."""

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
        c = jnp.exp(self.raw[...])
        _calls.get([]).append((self, c))
        return c


def follow(curvature: Curvature) -> Curvature:
    """The `LearnableCurvature` whose value a callable returns; failing that, the callable or the number.

    A lambda keeps reading the model that it closed over, not the copy that `nnx.jit` traces, so
    calling it there would give a stale constant. The module itself is traced with the model.
    """
    if not callable(curvature):
        as_curvature(curvature, jnp.float32)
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
    """A curvature in the static form that a `ManifoldParam` keeps."""
    if isinstance(curvature, LearnedTag):
        return curvature
    followed = follow(curvature)
    return followed.raw.get_metadata("learned_tag") if isinstance(followed, LearnableCurvature) else followed


class ManifoldParam(nnx.Param):
    """A parameter whose last axis holds points of `manifold`; the Riemannian optimizers keep them on it.

    Args:
        value: the points, in float32 or wider.
        manifold: a `Poincare`, `Hyperboloid`, `ProperVelocity` or `Euclidean`.
        curvature: a number, a `LearnableCurvature`, or a lambda that returns the value of one.
        **metadata: as for `nnx.Param`, such as `out_sharding=("model", None)`.
    """

    def __init__(self, value: Array, *, manifold: Manifold, curvature: Curvature, **metadata: Any) -> None:
        be_recognised(ManifoldParam)
        if not isinstance(manifold := as_ours(manifold), Manifold):
            raise UsageError(f"manifold must be a hypdist manifold such as Poincare(), not {manifold!r}")
        if getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16):
            raise UsageError(f"{value.dtype} cannot keep a point on a manifold; store it in float32")
        tag = 0.0 if isinstance(manifold, Euclidean) else curvature_tag(curvature)
        super().__init__(value, manifold=manifold, curvature=tag, **metadata)
