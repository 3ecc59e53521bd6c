"""The seven hyperbolic regression heads, the distance head, two Euclidean baselines, and any matrix."""

from hypdist.heads.base import Head
from hypdist.heads.busemann import HypRegressionHyperboloidBusemann, HypRegressionPoincareBusemann
from hypdist.heads.distance import DistanceHead
from hypdist.heads.euclidean import CosineHead, LinearHead
from hypdist.heads.fgg import FGGLorentzMLR
from hypdist.heads.ganea import HypRegressionPoincare
from hypdist.heads.hyperplane import HypRegressionHyperboloid, HypRegressionPoincarePP, HypRegressionPV
from hypdist.heads.lifting import lift
from hypdist.heads.matrix import MatrixHead

__all__ = [
    "CosineHead",
    "DistanceHead",
    "FGGLorentzMLR",
    "Head",
    "HypRegressionHyperboloid",
    "HypRegressionHyperboloidBusemann",
    "HypRegressionPV",
    "HypRegressionPoincare",
    "HypRegressionPoincareBusemann",
    "HypRegressionPoincarePP",
    "LinearHead",
    "MatrixHead",
    "lift",
]
