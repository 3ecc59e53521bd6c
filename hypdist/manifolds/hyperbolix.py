"""Living beside hyperbolix, which is never imported."""

from __future__ import annotations

import sys
from typing import Any

from hypdist.errors import UsageError
from hypdist.manifolds.euclidean import Euclidean
from hypdist.manifolds.hyperboloid import Hyperboloid
from hypdist.manifolds.poincare import Poincare
from hypdist.manifolds.proper_velocity import ProperVelocity

_OURS = {kind.__name__: kind for kind in (Euclidean, Hyperboloid, Poincare, ProperVelocity)}


def as_ours(manifold: Any) -> Any:
    """Our manifold for one of hyperbolix's, and anything else as it is."""
    names = [kind.__name__ for kind in type(manifold).__mro__ if kind.__module__.startswith("hyperbolix.")]
    if not names:
        return manifold
    if names[0] not in _OURS:
        raise UsageError(
            f"hypdist has no {names[0]} manifold, only {', '.join(_OURS)}; give its parameters to "
            "hyperbolix's own optimizer, with optax.multi_transform"
        )
    return _OURS[names[0]](getattr(manifold, "dtype", "float32"), c=float(getattr(manifold, "c", 0) or 1))


def be_recognised(ours: type) -> None:
    """hyperbolix's optimizers know a point by its class alone, so ours takes theirs as its base."""
    theirs = getattr(sys.modules.get("hyperbolix.optim"), "ManifoldParam", None)
    if theirs and not issubclass(ours, theirs):
        ours.__bases__ = (theirs,)
