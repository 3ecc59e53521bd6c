"""Geometry: three models of hyperbolic space, and flat space.

The method names and signatures follow hyperbolix, another JAX library of hyperbolic layers.

Notation: the curvature is −c, and a point's *radius* ρ is √c times its distance from the origin.
"""

from hypdist.manifolds import isometry_mappings
from hypdist.manifolds.base import Manifold
from hypdist.manifolds.euclidean import Euclidean
from hypdist.manifolds.hyperboloid import Hyperboloid
from hypdist.manifolds.poincare import Poincare
from hypdist.manifolds.proper_velocity import ProperVelocity

__all__ = ["Euclidean", "Hyperboloid", "Manifold", "Poincare", "ProperVelocity", "isometry_mappings"]
