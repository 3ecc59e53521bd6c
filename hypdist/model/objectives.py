"""The trainer's losses: what each scores in a step, and what its probabilities mean."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import MarginKind, Precision
from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.kernels.selection import Implementation
from hypdist.kernels.tile import Ranking
from hypdist.losses.binary import binary_call
from hypdist.losses.margins import Margin
from hypdist.losses.ranking import scaled_top_k
from hypdist.losses.sampling import Sample
from hypdist.losses.softmax import softmax_call
from hypdist.losses.streamed import Call
from hypdist.parts import Part, Statistics


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss is given in a step."""

    inputs: tuple[Head, Array, Array, ArrayLike]
    """The head, its input, the labels and c."""
    sample: Sample | None
    implementation: Implementation
    exclude: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSpec(Part):
    logit_scale: float = 1.0
    precision: Precision = "highest"

    inherited = ("logit_scale",)

    @property
    def sampled_classes(self) -> int:
        """How many classes a step draws to score beside its labels. With 0 it scores all."""
        return 0

    def call(self, given: LossInputs) -> Call:
        """The streamed loss of a batch, not yet run: the step may update the head while it runs."""
        raise NotImplementedError

    def in_parts(self, owners: Array, labels: Array, rows: int) -> tuple[Array, Array, Array]:
        """Where a row's labels are cut into parts: owners, labels and weights whose losses sum to the row's.

        The first `rows` are the batch's own. This holds for any loss that is a mean over a row's labels.
        """
        counts = jnp.sum(labels >= 0, axis=1)
        return owners, labels, counts / jnp.maximum(jax.ops.segment_sum(counts, owners, rows), 1)[owners]

    def best(self, head: Head, x: Array, k: int, c: ArrayLike, exclude: Array | None) -> Ranking:
        """The probabilities and the ids of each row's k best classes."""
        raise NotImplementedError

    def probabilities(self, head: Head, some: Array, logits: Array) -> Array:
        """Those of `best`, for `some` of a head's dense `logits`, the greatest first."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxSpec(LossSpec):
    negatives: int | None = None
    label_smoothing: float = 0.0
    margin: float = 0.0
    margin_kind: MarginKind = "angular"

    def __post_init__(self) -> None:
        Margin(self.margin, self.margin_kind)
        if self.negatives and self.label_smoothing:
            raise UsageError("give negatives or label_smoothing, not both")

    @property
    def sampled_classes(self) -> int:
        return self.negatives or 0

    def unused(self, data: Statistics) -> dict[str, str]:
        if data.labels_per_row > 1:
            return dict.fromkeys(("margin", "margin_kind"), "a margin needs one label a row")
        return {} if self.margin or data.kind == "image" else {"margin_kind": "there is no --margin"}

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

    def best(self, head: Head, x: Array, k: int, c: ArrayLike, exclude: Array | None) -> Ranking:
        logarithms, ids = scaled_top_k(head, x, k, c, exclude, self.logit_scale, normalize=True)
        return jnp.exp(logarithms), ids

    def probabilities(self, head: Head, some: Array, logits: Array) -> Array:
        shares, whole = (jnp.exp(self.logit_scale * (one - some[:, :1])) for one in (some, logits))
        return shares / jnp.sum(whole, axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinarySpec(LossSpec):
    def logit_bias(self, head: Head) -> float:
        """So that every class starts unlikely."""
        return -math.log(head.num_classes)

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
        """Each further part scores the negatives again, so the loss of no labels is taken off for it."""
        weights = (labels[:, 0] >= 0).astype(jnp.float32)
        return (
            jnp.concatenate([owners, owners[rows:]]),
            jnp.concatenate([labels, jnp.full_like(labels[rows:], -1)]),
            jnp.concatenate([weights, -weights[rows:]]),
        )

    def best(self, head: Head, x: Array, k: int, c: ArrayLike, exclude: Array | None) -> Ranking:
        logits, ids = scaled_top_k(head, x, k, c, exclude, self.logit_scale)
        return jax.nn.sigmoid(logits + self.logit_bias(head)), ids

    def probabilities(self, head: Head, some: Array, logits: Array) -> Array:
        return jax.nn.sigmoid(self.logit_scale * some + self.logit_bias(head))
