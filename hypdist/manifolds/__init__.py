"""Geometry: three models of hyperbolic space, and flat space."""

from hypdist.manifolds import isometry_mappings
from hypdist.manifolds.base import Manifold
from hypdist.manifolds.euclidean import Euclidean
from hypdist.manifolds.hyperboloid import Hyperboloid
from hypdist.manifolds.poincare import Poincare
from hypdist.manifolds.proper_velocity import ProperVelocity

__all__ = ["Euclidean", "Hyperboloid", "Manifold", "Poincare", "ProperVelocity", "isometry_mappings"]
