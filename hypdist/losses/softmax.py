"""Softmax cross-entropy over sharded classes."""

from __future__ import annotations

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import MarginKind, Precision
from hypdist.errors import UsageError, require_positive
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.selection import Implementation
from hypdist.losses.labels import mask_ignored
from hypdist.losses.margins import Margin
from hypdist.losses.plan import BatchAxes, LossPlan, Options, as_constants
from hypdist.losses.sampling import Sample
from hypdist.losses.streamed import Call, Objective, Targets, Terms, streamed_losses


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
    softcap: float | None = None,
    batch_axes: BatchAxes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
    return_logsumexp: bool = False,
) -> Any:
    """Computes each row's softmax cross-entropy without forming the logits.

    With z = logit_scale · head(x, c),

        loss = ln Σₖ exp(zₖ) − z[label]

    Each device scores its own classes one tile at a time, and again in the backward pass. Devices that hold
    different classes exchange nothing larger than batch × dim. Reverse-mode gradients reach x, the head, c
    and `logit_scale`.

    Args:
        head: A head; or a (classes, dim) matrix, an `Embedding`, an `nnx.Embed` or an `nnx.Linear`.
        x: The head's input, (..., head.in_dim); see `lift`.
        labels: Integer class ids, (...). A row whose label is −1 has no loss and no gradient. For several
            labels a row, give ids (..., width) padded with −1, or a label matrix (..., classes) of 0 and 1,
            which may be a SciPy sparse one. The target is then spread evenly over the row's labels.
        c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.
        exclude: Classes that each row leaves out, as if the head lacked them, in any form that `labels`
            takes. A row's own labels stay. Each column adds a comparison to each logit.
        ignore_index: A further label that means none, such as −100 or a padding token.
        sample: A `Sample` that includes these `labels`, as from `sample_classes`, to score only its classes.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes. It cannot be
            combined with `sample`.
        margin: Lowers the logit of each row's label, as `margin_kind` says. It needs one label a row.
        margin_kind: "angular" rotates the class away from the input by `margin` radians (ArcFace).
            "additive" subtracts it from the cosine (CosFace), or adds it to a hyperbolic head's distance, in
            units of 1/√c.
        logit_scale: A scalar factor on all logits, which may be learned.
        softcap: Bounds the logits, as Gemma does: each z becomes softcap · tanh(z / softcap), after any
            margin and before a sample's weights. It must be a positive Python number.
        batch_axes: The mesh axes that split the batch. Defaults to all that do not split the classes.
            On Auto axes, pass x's `PartitionSpec` if it is split along a later axis, such as the sequence.
        precision: The precision of the batch × classes products. "highest" is the compute type's on every
            device; "bfloat16x3" keeps 16 bits of their operands, on tensor cores; "bfloat16" keeps 8. Sums
            and the label's logit keep the compute type.
        implementation: "xla"; "pallas" for the fused kernel, which is interpreted where there is no GPU or
            TPU; or "auto", for the fastest backend that is correct on this device.
        tile: The (rows, classes) that a device scores at a time. By default it is autotuned.
        return_logsumexp: Whether to return each row's ln Σ exp(z) too, with its gradient, as a z-loss needs.

    Returns:
        The losses, (...), in the compute type and sharded like the leading axes of x. With
        `return_logsumexp`, a pair of such arrays, in which an ignored row has zeros.

    Raises:
        ValueError: If a shape or an option is wrong, or a label is out of range. A traced label out of range
            gives a NaN loss instead.

    Example:
        At the origin a new Busemann head gives all classes the same logit, so the loss is ln 100.

        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from flax import nnx
        >>> ball = hypdist.manifolds.Poincare()
        >>> head = hypdist.heads.HypRegressionPoincareBusemann(ball, 4, 100, rngs=nnx.Rngs(0))
        >>> x = hypdist.lift(head, jnp.zeros((3, 4)))
        >>> print(np.asarray(hypdist.cross_entropy(head, x, jnp.array([7, 99, -1]))).round(3))
        [4.605 4.605 0.   ]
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
        softcap=softcap,
        batch_axes=batch_axes,
        precision=precision,
        implementation=implementation,
        tile=tile,
    )
    return streamed_losses(*call, finish=_with_logsumexp if return_logsumexp else None)


def _with_logsumexp(losses: Array, terms: Terms) -> tuple[Array, Array]:
    """Adds each row's logsumexp to the result. It is z − ln p for any class, here the first label."""
    return losses, terms.first_label + _first_label_loss(terms)


def _first_label_loss(terms: Terms) -> Array:
    """−ln p of the first label, computed as softplus(logsumexp(other logits) − its logit).

    Unlike logsumexp(all logits) − its logit, this stays accurate as p nears 1.
    """
    peak, mass, _ = terms.other_classes  # The mass is at least 1 unless there is no other class at all.
    return jax.nn.softplus((peak - terms.first_label) + jnp.log(jnp.where(mass == 0, 1, mass)))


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
    softcap: float | None = None,
    **options: Unpack[Options],
) -> Call:
    """Checks the arguments of `cross_entropy`, and chooses its backend."""
    head = as_head(head)
    x, c = head.checked_input(x, c)
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    if isinstance(softcap, jax.core.Tracer):
        raise UsageError("softcap is compiled into the kernels, so pass a Python number and not a traced one")
    require_positive(softcap=softcap)
    labels = mask_ignored(labels, ignore_index, (*x.shape[:-1], head.num_classes))
    targets = Targets.checked(labels, exclude, x, head)
    num_rows = x.size // head.in_dim
    if margin and targets.ids.size > num_rows:
        raise UsageError("a margin sets one class above all others, so it needs one label a row")
    if sample is not None:
        if not isinstance(sample, Sample):
            raise UsageError(
                f"sample must be what hypdist.sample_classes returns, or a hypdist.Sample of your own ids, "
                f"not {type(sample).__name__}"
            )
        sample.require_classes_below(head.num_classes)
        if label_smoothing:
            raise UsageError("label smoothing needs every class's logit; use it or sampling, not both")
        head = head.take(sample.ids)
    plan = LossPlan.make(
        head,
        x,
        smoothing=label_smoothing > 0,
        softcap=None if softcap is None else float(softcap),
        sampled=sample is not None,
        **options,
    )
    objective = Softmax(float(label_smoothing), head.num_classes, Margin(float(margin), margin_kind))
    return Call(head, x, targets, as_constants(c, logit_scale), sample, plan, objective)


@dataclasses.dataclass(frozen=True)
class Softmax(Objective):
    """The softmax loss, with the target spread evenly over a row's labels."""

    smoothing: float
    num_classes: int
    margin: Margin
    scores_unlabelled = False
    additive = False

    def __call__(self, terms: Terms) -> Array:
        # The loss is logsumexp − (the target's mean logit). Start with the whole target on the first label,
        # then correct for spreading it over all labels, and for smoothing it over all classes.
        first = terms.first_label
        loss = _first_label_loss(terms)
        label_mean = (first + terms.further_labels) / jnp.maximum(terms.num_labels, 1)
        loss += jnp.where(terms.num_labels > 1, first - label_mean, 0)
        if self.smoothing:
            class_mean = (first + terms.other_classes.total) / (self.num_classes - terms.num_excluded)
            loss += self.smoothing * (label_mean - class_mean)
        return loss
