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

_HYPERBOLIX_EQUIVALENTS = {
    "mark_manifold_param": "ManifoldParam(param[...], manifold=manifold, curvature=curvature)",
    "get_manifold_info": "a ManifoldParam's .manifold and .curvature",
    "has_manifold_params": "bool(nnx.state(model, ManifoldParam))",
}


def __getattr__(name: str) -> None:
    if name in _HYPERBOLIX_EQUIVALENTS:
        # An import statement would hide the message of an AttributeError.
        raise ImportError(f"hyperbolix's {name} is, in hypdist, {_HYPERBOLIX_EQUIVALENTS[name]}")
    raise AttributeError(f"module 'hypdist.optim' has no attribute {name!r}")
