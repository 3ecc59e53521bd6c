"""The seven hyperbolic regression heads, and two Euclidean baselines."""

from hypdist.heads.base import Head
from hypdist.heads.busemann import HypRegressionHyperboloidBusemann, HypRegressionPoincareBusemann
from hypdist.heads.euclidean import CosineHead, LinearHead
from hypdist.heads.fgg import FGGLorentzMLR
from hypdist.heads.ganea import HypRegressionPoincare
from hypdist.heads.hyperplane import HypRegressionHyperboloid, HypRegressionPoincarePP, HypRegressionPV
from hypdist.heads.lifting import lift

__all__ = [
    "CosineHead",
    "FGGLorentzMLR",
    "Head",
    "HypRegressionHyperboloid",
    "HypRegressionHyperboloidBusemann",
    "HypRegressionPV",
    "HypRegressionPoincare",
    "HypRegressionPoincareBusemann",
    "HypRegressionPoincarePP",
    "LinearHead",
    "lift",
]
