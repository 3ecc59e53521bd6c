"""Class-sharded hyperbolic classifiers on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from hypdist import heads, manifolds, nn_layers, optim, testing
from hypdist.heads import lift
from hypdist.losses import cross_entropy, top_k
from hypdist.optim import LearnableCurvature, ManifoldParam, riemannian_adam, riemannian_sgd
from hypdist.sharding import make_mesh

if TYPE_CHECKING:
    from hypdist.training import Config, load, train

__version__ = "0.1.0"

__all__ = [
    "Config",
    "LearnableCurvature",
    "ManifoldParam",
    "cross_entropy",
    "heads",
    "lift",
    "load",
    "make_mesh",
    "manifolds",
    "nn_layers",
    "optim",
    "riemannian_adam",
    "riemannian_sgd",
    "testing",
    "top_k",
    "train",
]


def __getattr__(name: str) -> Any:
    # The trainer brings in Grain, Orbax and scikit-learn, which the rest of the library does without.
    if name in ("Config", "load", "train"):
        return getattr(importlib.import_module("hypdist.training"), name)
    raise AttributeError(f"module 'hypdist' has no attribute {name!r}")
