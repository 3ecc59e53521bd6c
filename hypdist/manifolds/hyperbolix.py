"""Working with hyperbolix's manifolds and optimizers, without ever importing it."""

from __future__ import annotations

import sys
from typing import Any

from hypdist.errors import UsageError
from hypdist.manifolds.euclidean import Euclidean
from hypdist.manifolds.hyperboloid import Hyperboloid
from hypdist.manifolds.poincare import Poincare
from hypdist.manifolds.proper_velocity import ProperVelocity

_MANIFOLDS = {kind.__name__: kind for kind in (Euclidean, Hyperboloid, Poincare, ProperVelocity)}


def from_hyperbolix(manifold: Any) -> Any:
    """Converts a manifold of hyperbolix to hypdist's equivalent. Anything else is returned as it is."""
    names = [kind.__name__ for kind in type(manifold).__mro__ if kind.__module__.startswith("hyperbolix.")]
    if not names:
        return manifold
    if names[0] not in _MANIFOLDS:
        raise UsageError(
            f"hypdist has no {names[0]} manifold, only {', '.join(_MANIFOLDS)}; give its parameters to "
            "hyperbolix's own optimizer, with optax.multi_transform"
        )
    dtype = getattr(manifold, "dtype", "float32")
    c = float(getattr(manifold, "c", 0) or 1)
    return _MANIFOLDS[names[0]](dtype, c=c)


def register_with_hyperbolix(param_class: type) -> None:
    """Makes `param_class` a subclass of hyperbolix's `ManifoldParam`, if the user has imported that.

    hyperbolix's optimizers recognise a point by its class alone.
    """
    base = getattr(sys.modules.get("hyperbolix.optim"), "ManifoldParam", None)
    if base and not issubclass(param_class, base):
        param_class.__bases__ = (base,)
