"""The heads by the names that `--head` takes."""

from __future__ import annotations

from typing import Any, Literal, get_args

from flax import nnx

from hypdist import heads
from hypdist.errors import require_choice
from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.heads.hyperplane import ClampedHead
from hypdist.manifolds.parameters import Curvature

HeadName = Literal[
    "poincare",
    "poincare-pp",
    "hyperboloid",
    "pv",
    "fgg",
    "poincare-busemann",
    "hyperboloid-busemann",
    "linear",
    "cosine",
]

HEADS: dict[str, Any] = {
    "poincare": heads.HypRegressionPoincare,
    "poincare-pp": heads.HypRegressionPoincarePP,
    "hyperboloid": heads.HypRegressionHyperboloid,
    "pv": heads.HypRegressionPV,
    "fgg": heads.FGGLorentzMLR,
    "poincare-busemann": heads.HypRegressionPoincareBusemann,
    "hyperboloid-busemann": heads.HypRegressionHyperboloidBusemann,
    "linear": heads.LinearHead,
    "cosine": heads.CosineHead,
}


def build_head(
    name: str,
    dim: int,
    num_classes: int,
    *,
    rngs: nnx.Rngs,
    curvature: Curvature = 1.0,
    clamping_factor: float | None = None,
) -> heads.Head:
    """The named head for `lift`ed activations of width `dim`. It takes tangent input where it can."""
    require_choice("head", name, get_args(HeadName))
    cls = HEADS[name]
    options: dict[str, Any] = {"rngs": rngs}
    if issubclass(cls, ClampedHead):
        options["clamping_factor"] = clamping_factor
    if cls is heads.HypRegressionPoincare:
        options["curvature"] = curvature
    if issubclass(cls, HyperbolicHead):
        return cls(cls.model(), dim + cls.model.time_entries, num_classes, input_space="tangent", **options)
    return cls(dim + (cls is heads.FGGLorentzMLR), num_classes, **options)
