"""The heads by the names that `--head` takes."""

from __future__ import annotations

from typing import Any, get_args

from flax import nnx

from hypdist import heads
from hypdist.choices import HeadName
from hypdist.errors import require_choice
from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.heads.hyperplane import ClampedHead
from hypdist.manifolds import Hyperboloid
from hypdist.manifolds.parameters import Curvature

HEADS: dict[str, Any] = {
    "poincare": heads.HypRegressionPoincare,
    "poincare-pp": heads.HypRegressionPoincarePP,
    "hyperboloid": heads.HypRegressionHyperboloid,
    "pv": heads.HypRegressionPV,
    "fgg": heads.FGGLorentzMLR,
    "poincare-busemann": heads.HypRegressionPoincareBusemann,
    "hyperboloid-busemann": heads.HypRegressionHyperboloidBusemann,
    "distance": heads.DistanceHead,
    "linear": heads.LinearHead,
    "cosine": heads.CosineHead,
}


def model_of(name: str) -> Any:
    """The manifold class that the named hyperbolic head is built on."""
    return Hyperboloid if name == "distance" else HEADS[name].model


def build_head(
    name: str,
    dim: int,
    num_classes: int,
    *,
    rngs: nnx.Rngs,
    curvature: Curvature = 1.0,
    clamping_factor: float | None = None,
    init_scale: float = 1.0,
) -> heads.Head:
    """The named head for `lift`ed activations of width `dim`. It takes tangent input where it can.

    `init_scale` is a factor on the class rows that the constructor draws.
    """
    require_choice("head", name, get_args(HeadName))
    cls = HEADS[name]
    options: dict[str, Any] = {"rngs": rngs}
    if issubclass(cls, ClampedHead):
        options["clamping_factor"] = clamping_factor
    if cls in (heads.HypRegressionPoincare, heads.DistanceHead):
        options["curvature"] = curvature
    if cls is heads.DistanceHead:
        options["init_scale"] = 0.01 * init_scale
    if cls is heads.FGGLorentzMLR:
        # Its hyperplane lies at bias / |z|, so a short row would start far from every input.
        options["init_bias"] = 0.5 * init_scale
    if issubclass(cls, HyperbolicHead):
        model = model_of(name)
        head = cls(model(), dim + model.time_entries, num_classes, input_space="tangent", **options)
    else:
        head = cls(dim + (cls is heads.FGGLorentzMLR), num_classes, **options)
    if init_scale != 1 and "kernel" in head.class_dims:
        head.kernel[...] *= init_scale
    return head
