"""The trainer's losses: what each scores in a step, and what its probabilities mean."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import MarginKind, Precision, Sampler
from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.kernels.selection import Implementation
from hypdist.losses.binary import binary_call
from hypdist.losses.frequencies import Frequencies
from hypdist.losses.margins import Margin
from hypdist.losses.sampling import Sample
from hypdist.losses.softmax import softmax_call
from hypdist.losses.streamed import Call
from hypdist.model.scores import ScoreMap, Sigmoid, Softmax, unlikely
from hypdist.parts import Part, Statistics


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss is given in a step."""

    inputs: tuple[Head, Array, Array, ArrayLike]
    """The head, its input, the labels and c."""
    sample: Sample | None
    """The classes drawn for this step, or None to score all classes."""
    implementation: Implementation
    exclude: Array | None = None
    """For each row, the classes to leave out of its loss."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSpec(Part):
    logit_scale: float = 1.0
    precision: Precision = "highest"

    # A run that starts from a trained model takes its `logit_scale`, unless the user gives one.
    inherited = ("logit_scale",)
    # Whether a row's labels share one probability. The default `logit_scale` depends on it.
    labels_compete = True

    @property
    def sampled_classes(self) -> int:
        """How many classes a step draws to score beside its labels. With 0 it scores all."""
        return 0

    def frequencies(self, counts: np.ndarray | None) -> Frequencies | None:
        """What those are drawn by, given each class's number of training rows. With None, uniformly."""
        return None

    def call(self, given: LossInputs) -> Call:
        """The streamed loss of a batch, not yet run: the step may update the head while it runs."""
        raise NotImplementedError

    def in_parts(self, owners: Array, labels: Array, rows: int) -> tuple[Array, Array, Array]:
        """Gives the weights that combine the losses of a row's parts into the loss of the whole row.

        A batch's array of labels has a fixed width. A row with more labels than that is cut into parts, which
        share its input and are each scored like a row. By default a part's weight is its share of the row's
        labels, which is right for any loss that is a mean over those labels.

        Args:
            owners: (parts,), the row of the batch that each part belongs to.
            labels: (parts, width), padded with −1.
            rows: The batch size. The first `rows` parts are the batch's rows, and the rest their overflow.

        Returns:
            The owners, labels and weights of the parts to score. A row's loss is the weighted sum of its
            parts' losses.
        """
        counts = jnp.sum(labels >= 0, axis=1)
        row_counts = jax.ops.segment_sum(counts, owners, rows)
        return owners, labels, counts / jnp.maximum(row_counts, 1)[owners]

    def raw_scores(self, head: Head) -> ScoreMap:
        """How predictions turn logits into scores when the run has no calibration."""
        return Softmax()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxSpec(LossSpec):
    negatives: int | None = None
    sampler: Sampler = "uniform"
    label_smoothing: float = 0.0
    margin: float = 0.0
    margin_kind: MarginKind = "angular"

    def __post_init__(self) -> None:
        Margin(self.margin, self.margin_kind)  # Raises if they are invalid.
        if self.negatives and self.label_smoothing:
            raise UsageError("give negatives or label_smoothing, not both")

    @property
    def sampled_classes(self) -> int:
        return self.negatives or 0

    def frequencies(self, counts: np.ndarray | None) -> Frequencies | None:
        if not self.negatives or self.sampler == "uniform":
            return None
        if counts is None:
            raise UsageError(
                "sampler popularity needs each class's number of rows, and with classes= a data set's rows "
                "are not counted; leave one of the two out"
            )
        return Frequencies(counts, self.negatives)

    def unused(self, data: Statistics) -> dict[str, str]:
        reasons = {} if self.negatives else {"sampler": "there are no --negatives"}
        if data.labels_per_row > 1:
            reasons |= dict.fromkeys(("margin", "margin_kind"), "a margin needs one label a row")
        elif not self.margin and data.kind != "image":  # Images may get a margin by default.
            reasons["margin_kind"] = "there is no --margin"
        return reasons

    def call(self, given: LossInputs) -> Call:
        return softmax_call(
            *given.inputs,
            exclude=given.exclude,
            sample=given.sample,
            label_smoothing=self.label_smoothing,
            margin=self.margin,
            margin_kind=self.margin_kind,
            logit_scale=self.logit_scale,
            precision=self.precision,
            implementation=given.implementation,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinarySpec(LossSpec):
    labels_compete = False

    def logit_bias(self, head: Head) -> float:
        return unlikely(head.num_classes)

    def call(self, given: LossInputs) -> Call:
        return binary_call(
            *given.inputs,
            exclude=given.exclude,
            logit_scale=self.logit_scale,
            logit_bias=self.logit_bias(given.inputs[0]),
            precision=self.precision,
            implementation=given.implementation,
        )

    def in_parts(self, owners: Array, labels: Array, rows: int) -> tuple[Array, Array, Array]:
        """Like `LossSpec.in_parts`, for a loss that is a sum over all classes.

        A part's loss is that of a row with no labels, plus one term for each of its labels. Adding up the
        parts would count the former once for each part. So each overflow part gets a copy with no labels and
        the weight −1, which leaves only its labels' terms.
        """
        weights = (labels[:, 0] >= 0).astype(jnp.float32)  # 0 for a part that is padding.
        return (
            jnp.concatenate([owners, owners[rows:]]),
            jnp.concatenate([labels, jnp.full_like(labels[rows:], -1)]),
            jnp.concatenate([weights, -weights[rows:]]),
        )

    def raw_scores(self, head: Head) -> ScoreMap:
        return Sigmoid(self.logit_bias(head))
