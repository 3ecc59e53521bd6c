"""Binary cross-entropy over sharded classes."""

from __future__ import annotations

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.selection import Implementation
from hypdist.losses.plan import BatchAxes, LossPlan, Options, as_constants
from hypdist.losses.streamed import Call, Objective, Targets, Terms, streamed_losses


def binary_cross_entropy(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    logit_bias: ArrayLike = 0.0,
    batch_axes: BatchAxes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> Array:
    """Computes each row's sigmoid cross-entropy, summed over all classes, without forming the logits.

    This is the loss for multi-label problems. With z = logit_scale · head(x, c) + logit_bias,

        loss = Σₖ softplus(zₖ) − (the sum of z over the row's labels)

    It streams over the classes as `cross_entropy` does. Reverse-mode gradients reach x, the head, c,
    `logit_scale` and `logit_bias`.

    Args:
        head: A head; or a (classes, dim) matrix, an `Embedding`, an `nnx.Embed` or an `nnx.Linear`.
        x: The head's input, (..., head.in_dim); see `lift`.
        labels: Each row's class ids, (..., width), padded with −1; or any other form that `cross_entropy`
            takes. A row with no label is a negative for every class. To ignore a row, multiply its loss by 0.
        c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.
        exclude: Classes that each row leaves out, in any form that `labels` takes. Its own labels stay.
        logit_scale: A scalar factor on all logits, which may be learned.
        logit_bias: A scalar added to all logits, which may be learned. Set it near −ln(classes), or the first
            steps go into learning that most classes are absent.
        batch_axes: The mesh axes that split the batch, as in `cross_entropy`.
        precision: "highest", "bfloat16x3" or "bfloat16", as in `cross_entropy`.
        implementation: "auto", "xla" or "pallas", as in `cross_entropy`.
        tile: The (rows, classes) that a device scores at a time. By default it is autotuned.

    Returns:
        The losses, (...), in the compute type and sharded like the leading axes of x.

    Raises:
        ValueError: If a shape is wrong or a label is out of range. A traced label out of range gives a NaN
            loss instead.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> classes = jnp.eye(3)  # With this matrix as the head, the logits are x itself.
        >>> x = jnp.array([[0.0, 0.0, 0.0], [4.0, -4.0, 4.0]])
        >>> labels = jnp.array([[1, -1], [0, 2]])
        >>> losses = hypdist.binary_cross_entropy(classes, x, labels)
        >>> print(np.asarray(losses).round(3))  # The first is 3 ln 2.
        [2.079 0.054]
    """
    call = binary_call(
        head,
        x,
        labels,
        c,
        exclude=exclude,
        logit_scale=logit_scale,
        logit_bias=logit_bias,
        batch_axes=batch_axes,
        precision=precision,
        implementation=implementation,
        tile=tile,
    )
    return streamed_losses(*call)


def binary_call(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    logit_bias: ArrayLike = 0.0,
    **options: Unpack[Options],
) -> Call:
    """Checks the arguments of `binary_cross_entropy`, and chooses its backend."""
    head = as_head(head)
    x, c = head.checked_input(x, c)
    targets = Targets.checked(labels, exclude, x, head)
    plan = LossPlan.make(head, x, binary=True, **options)
    return Call(head, x, targets, as_constants(c, logit_scale, logit_bias), None, plan, Binary())


@dataclasses.dataclass(frozen=True)
class Binary(Objective):
    """The binary loss: Σ softplus(z) over all classes, minus z for each label."""

    scores_unlabelled = True
    additive = True

    def __call__(self, terms: Terms) -> Array:
        # `total` is Σ softplus(z) over every class but the first label. That includes the further labels,
        # whose loss is softplus(z) − z, so their logits are subtracted.
        other_losses = terms.other_classes.total - terms.further_labels
        # For the first label, softplus(z) − z is softplus(−z), in which nothing cancels.
        return other_losses + jnp.where(terms.num_labels > 0, jax.nn.softplus(-terms.first_label), 0)
