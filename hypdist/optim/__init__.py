"""Riemannian optimizers, and the parameters that they recognise."""

from hypdist.manifolds.parameters import LearnableCurvature, ManifoldParam
from hypdist.optim.rules import riemannian_adagrad, riemannian_adam, riemannian_sgd
from hypdist.optim.sparse import touched_rows

__all__ = [
    "LearnableCurvature",
    "ManifoldParam",
    "riemannian_adagrad",
    "riemannian_adam",
    "riemannian_sgd",
    "touched_rows",
]
