"""Riemannian optimizers, and the parameters that they recognise."""

from hypdist.manifolds.parameters import LearnableCurvature, ManifoldParam
from hypdist.optim.rules import riemannian_adam, riemannian_sgd

__all__ = ["LearnableCurvature", "ManifoldParam", "riemannian_adam", "riemannian_sgd"]
