"""The one description of a model, from which `train`, `load`, `plan` and `doctor` all build it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.spec import EncoderSpec, Site
from hypdist.errors import UsageError
from hypdist.heads.spec import HeadSpec
from hypdist.model.kinds import ENCODERS, HEADS, LOSSES
from hypdist.model.objectives import LossSpec
from hypdist.parts import Part, Values


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    encoder: EncoderSpec
    head: HeadSpec
    loss: LossSpec

    def __post_init__(self) -> None:
        if self.loss.sampled_classes and self.head.moves_points:
            raise UsageError(
                "give negatives or learn_curvature, which moves every row of the "
                f"{HEADS.name_of(self.head)} head, not both"
            )

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> ModelSpec:
        return cls(ENCODERS.spec(settings), HEADS.spec(settings), LOSSES.spec(settings))

    @property
    def parts(self) -> dict[str, Part]:
        """The three specs, keyed by the name of the option that chooses each."""
        return {"encoder": self.encoder, "head": self.head, "loss": self.loss}

    @property
    def names(self) -> Values:
        """The values of --encoder, --head and --loss, such as "bag", "poincare" and "softmax"."""
        return {
            "encoder": ENCODERS.name_of(self.encoder),
            "head": HEADS.name_of(self.head),
            "loss": LOSSES.name_of(self.loss),
        }

    @property
    def fused(self) -> bool:
        """Whether the loss and head allow a fused step, which never stores the head's whole gradient.

        Such a step updates each block of classes as soon as that block's gradient is computed.
        """
        return not (self.loss.sampled_classes or self.head.moves_points)

    def site(self, featurizer: Featurizer | None) -> Site:
        """What building the encoder takes: its output width, its featurizer and whether the loss samples."""
        return Site(self.head.dim, featurizer, sampled=bool(self.loss.sampled_classes))
