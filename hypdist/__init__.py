"""Class-sharded hyperbolic classifiers on JAX."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hypdist import heads, manifolds, nn_layers, optim, testing
    from hypdist.config.settings import Config
    from hypdist.fused import fused_step
    from hypdist.heads import lift
    from hypdist.inference.classifier import load
    from hypdist.losses import (
        Frequencies,
        Sample,
        binary_cross_entropy,
        cross_entropy,
        label_ranks,
        sample_classes,
        top_k,
    )
    from hypdist.optim import (
        LearnableCurvature,
        ManifoldParam,
        riemannian_adagrad,
        riemannian_adam,
        riemannian_sgd,
        touched_rows,
    )
    from hypdist.saving import Checkpointable, restore, save
    from hypdist.sharding import Embedding, make_mesh, use_cpu_cores
    from hypdist.trainer import train

__version__ = "0.2.0"

__all__ = [
    "Checkpointable",
    "Config",
    "Embedding",
    "Frequencies",
    "LearnableCurvature",
    "ManifoldParam",
    "Sample",
    "binary_cross_entropy",
    "cross_entropy",
    "fused_step",
    "heads",
    "label_ranks",
    "lift",
    "load",
    "make_mesh",
    "manifolds",
    "nn_layers",
    "optim",
    "restore",
    "riemannian_adagrad",
    "riemannian_adam",
    "riemannian_sgd",
    "sample_classes",
    "save",
    "testing",
    "top_k",
    "touched_rows",
    "train",
    "use_cpu_cores",
]


def __getattr__(name: str) -> Any:
    # Parts load on first use: `--help` needs no JAX, and the library neither Grain nor Orbax.
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"hypdist.{name}"):
        return importlib.import_module(f"hypdist.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'hypdist' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"hypdist.{_HOMES[name]}"), name)
    parts = (importlib.import_module(f"hypdist.{part}") for part in _PARTS)
    return globals().setdefault(name, next(getattr(part, name) for part in parts if name in part.__all__))


def __dir__() -> list[str]:
    return __all__


_PARTS = ("sharding", "heads", "losses", "optim", "fused")
_HOMES = {"Config": "config.settings", "load": "inference.classifier", "train": "trainer"}
_HOMES |= dict.fromkeys(("Checkpointable", "restore", "save"), "saving")
