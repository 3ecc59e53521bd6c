"""Compatibility with the manifolds and optimizers of hyperbolix, another JAX library of hyperbolic layers.

It is not a dependency, so its classes are found by name and it is never imported here.
"""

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
    name = names[0]  # The object's own class, or the hyperbolix class that a user's subclass extends.
    if name not in _MANIFOLDS:
        raise UsageError(
            f"hypdist has no {name} manifold, only {', '.join(_MANIFOLDS)}; give its parameters to "
            "hyperbolix's own optimizer, with optax.multi_transform"
        )
    dtype = getattr(manifold, "dtype", "float32")
    c = float(getattr(manifold, "c", 0) or 1)  # A c that is missing, None or 0 becomes the default, 1.
    return _MANIFOLDS[name](dtype, c=c)


def register_with_hyperbolix(param_class: type) -> None:
    """Makes `param_class` a subclass of hyperbolix's `ManifoldParam`, if the user has imported that.

    hyperbolix's optimizers keep a parameter on its manifold only if it is an instance of that class.
    """
    base = getattr(sys.modules.get("hyperbolix.optim"), "ManifoldParam", None)
    if base and not issubclass(param_class, base):
        param_class.__bases__ = (base,)
