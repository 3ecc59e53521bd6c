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
from hypdist.losses.plan import Options, Plan, as_constants
from hypdist.losses.streamed import Call, Objective, Targets, Terms, streamed_losses
from hypdist.sharding.layout import Axes


def binary_cross_entropy(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    logit_bias: ArrayLike = 0.0,
    batch_axes: Axes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> Array:
    """Each example's Σₖ softplus(zₖ) − Σ z over its labels, for z = logit_scale · head(x, c) + logit_bias.

    That is one sigmoid cross-entropy for each class, summed. It streams as `cross_entropy` does, and has
    its arguments. `labels` (..., width) lists each row's classes, filled up with −1. A row with none is
    a negative for every class; to ignore a row, multiply its loss by 0. A `logit_bias` near −ln(classes)
    starts every class as unlikely as it is.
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
    x, c = (head := as_head(head)).checked_input(x, c)
    targets = Targets.checked(labels, exclude, x, head)
    plan = Plan.make(head, x, binary=True, **options)
    return Call(head, x, targets, as_constants(c, logit_scale, logit_bias), None, plan, Binary())


@dataclasses.dataclass(frozen=True)
class Binary(Objective):
    scores_unlabelled = True
    additive = True

    def __call__(self, terms: Terms) -> Array:
        rivals, first, others, count, _ = terms
        return rivals.total - others + jnp.where(count > 0, jax.nn.softplus(-first), 0)
