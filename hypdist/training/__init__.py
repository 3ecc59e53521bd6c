"""The trainer, and the classifiers that it leaves in a run folder."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hypdist.training.config import Config
    from hypdist.training.inference import load
    from hypdist.training.trainer import train

__all__ = ["Config", "load", "train"]


def __getattr__(name: str) -> Any:
    # Each loads on first use: `Config` needs no JAX, and `load` neither Grain nor Orbax.
    module = {"Config": "config", "load": "inference", "train": "trainer"}.get(name)
    if module is None:
        raise AttributeError(f"module 'hypdist.training' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hypdist.training.{module}"), name)
