"""Softmax cross-entropy over sharded classes."""

from __future__ import annotations

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import MarginKind, Precision
from hypdist.errors import UsageError
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.selection import Implementation
from hypdist.losses.labels import without
from hypdist.losses.margins import Margin
from hypdist.losses.plan import Options, Plan, as_constants
from hypdist.losses.sampling import Sample
from hypdist.losses.streamed import Call, Objective, Targets, Terms, streamed_losses
from hypdist.sharding.layout import Axes


def cross_entropy(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    ignore_index: int | None = None,
    sample: Sample | None = None,
    label_smoothing: float = 0.0,
    margin: float = 0.0,
    margin_kind: MarginKind = "angular",
    logit_scale: ArrayLike = 1.0,
    batch_axes: Axes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
    return_logsumexp: bool = False,
) -> Any:
    """Each example's softmax cross-entropy of `logit_scale * head(x, c)`, without forming the logits.

    Each device streams its own classes in tiles, forwards and again backwards. Only arrays of size
    batch × dim cross the class axis. Reverse-mode gradients reach x, the head, c and `logit_scale`.

    Args:
        head: any hypdist head; or a matrix (classes, dim) or an `Embedding`, for the logits x · row.
        x: its input, (..., head.in_dim).
        labels: integer class ids, (...). A label of −1 gives no loss and no gradient. Any other id
            out of range is an error, or under `jit` a NaN loss. For several labels a row, (..., width),
            filled up with −1: the target is then spread evenly over them.
        c: the curvature is −c. Defaults to the head's own where it has one, else to 1.
        exclude: classes that each row leaves out, as if the head lacked them, in any form that `labels`
            takes. A row's own labels stay. Each column adds a comparison to each logit.
        ignore_index: a further label that stands for none, such as −100 or a padding token.
        sample: from `sample_classes`, to score only those classes. It must have been drawn for `labels`.
        label_smoothing: the share of the target, from 0 to 1, that is spread over all classes.
        margin: a handicap on the logit of each row's label, of which it must have one.
        margin_kind: "additive" takes it off the cosine (CosFace), or adds it to a hyperbolic head's distance,
            in units of 1/√c. "angular" turns the class away from the input by that many radians (ArcFace).
        logit_scale: a factor on all logits, which may be learned.
        batch_axes: the mesh axes that split the batch. Defaults to all that do not split the classes.
        precision: of the batch × classes products. "highest" is the compute type's on every device;
            "bfloat16x3" keeps 16 bits of their operands, on tensor cores; "bfloat16" keeps 8. Sums and the
            target's logit keep the compute type.
        implementation: "xla"; "pallas" for the fused kernel, which is interpreted where there is no
            GPU or TPU; or "auto", for the fastest back end and tile that are right on this device.
        tile: the (rows, classes) that a device scores at a time. By default "auto" finds one.
        return_logsumexp: also give each row's log Σ exp(logit), with its gradient, as a z-loss needs.

    Returns:
        The losses (...), in the compute type, sharded like the leading axes of x. With
        `return_logsumexp` a pair of such arrays, in which an ignored row has zeros.
    """
    call = softmax_call(
        head,
        x,
        labels,
        c,
        exclude=exclude,
        ignore_index=ignore_index,
        sample=sample,
        label_smoothing=label_smoothing,
        margin=margin,
        margin_kind=margin_kind,
        logit_scale=logit_scale,
        batch_axes=batch_axes,
        precision=precision,
        implementation=implementation,
        tile=tile,
    )
    return streamed_losses(*call, finish=_with_logsumexp if return_logsumexp else None)


def _with_logsumexp(losses: Array, terms: Terms) -> tuple[Array, Array]:
    return losses, terms.first + _surprise(terms)


def _surprise(terms: Terms) -> Array:
    """−ln of the first label's probability, as a softplus, which keeps its accuracy as that nears 1."""
    peak, mass, _ = terms.rivals  # The mass is at least 1 unless there is no rival at all.
    return jax.nn.softplus((peak - terms.first) + jnp.log(jnp.where(mass == 0, 1, mass)))


def softmax_call(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    ignore_index: int | None = None,
    sample: Sample | None = None,
    label_smoothing: float = 0.0,
    margin: float = 0.0,
    margin_kind: MarginKind = "angular",
    logit_scale: ArrayLike = 1.0,
    **options: Unpack[Options],
) -> Call:
    x, c = (head := as_head(head)).checked_input(x, c)
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    targets = Targets.checked(without(labels, ignore_index), exclude, x, head)
    if margin and targets.ids.size > x.size // head.in_dim:
        raise UsageError("a margin sets one class above all others, so it needs one label a row")
    if sample is not None:
        if label_smoothing:
            raise UsageError("label smoothing needs every class's logit; use it or sampling, not both")
        head = head.take(sample.ids)
    plan = Plan.make(head, x, smoothing=label_smoothing > 0, sampled=sample is not None, **options)
    objective = Softmax(float(label_smoothing), head.num_classes, Margin(float(margin), margin_kind))
    return Call(head, x, targets, as_constants(c, logit_scale), sample, plan, objective)


@dataclasses.dataclass(frozen=True)
class Softmax(Objective):
    smoothing: float
    num_classes: int
    margin: Margin
    scores_unlabelled = False
    additive = False

    def __call__(self, terms: Terms) -> Array:
        rivals, first, others, count, excluded = terms
        loss = _surprise(terms)
        mean = (first + others) / jnp.maximum(count, 1)
        loss += jnp.where(count > 1, first - mean, 0)
        if self.smoothing:
            loss += self.smoothing * (mean - (first + rivals.total) / (self.num_classes - excluded))
        return loss
