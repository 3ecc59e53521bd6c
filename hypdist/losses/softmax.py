"""Softmax cross-entropy over sharded classes."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.selection import Implementation
from hypdist.kernels.stream import stream
from hypdist.kernels.tile import Precision
from hypdist.losses.plan import Constants, Plan, as_constants
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import Axes, pad_rows, spec_of

IGNORED = -1
"""The label of a row that has no loss."""


def cross_entropy(
    head: Head,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    label_smoothing: float = 0.0,
    logit_scale: ArrayLike = 1.0,
    batch_axes: Axes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> Array:
    """Each example's softmax cross-entropy of `logit_scale * head(x, c)`, without forming the logits.

    Each device streams its own classes in tiles, forwards and again backwards. Only arrays of size
    batch × dim cross the class axis. Reverse-mode gradients reach x, the head, c and `logit_scale`.

    Args:
        head: any hypdist head.
        x: its input, (..., head.in_dim).
        labels: integer class ids, (...). A label of −1 gives no loss and no gradient. Any other id
            out of range is an error, or under `jit` a NaN loss.
        c: the curvature is −c. Defaults to the head's own where it has one, else to 1.
        label_smoothing: the share of the target, from 0 to 1, that is spread over all classes.
        logit_scale: a factor on all logits, which may be learned.
        batch_axes: the mesh axes that split the batch. Defaults to all that do not split the classes.
        precision: of the batch × classes products. "highest" is the compute type's on every device;
            "bfloat16" rounds their operands. Sums and the target's logit keep the compute type.
        implementation: "xla"; "pallas" for the fused kernel, which is interpreted where there is no
            GPU or TPU; or "auto", for the kernel on devices where it is known to be right and faster.
        tile: the (rows, classes) that a device scores at a time. Defaults by platform and shape.

    Returns:
        The losses (...), in the compute type, sharded like the leading axes of x.
    """
    x, c = head.checked_input(x, c)
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    labels = _checked_labels(labels, x.shape[:-1], head.num_classes)
    plan = Plan.make(
        head,
        x,
        batch_axes=batch_axes,
        precision=precision,
        implementation=implementation,
        tile=tile,
        smoothing=label_smoothing > 0,
    )
    return planned_cross_entropy(head, x, labels, as_constants(c, logit_scale), plan, float(label_smoothing))


def _checked_labels(labels: Any, shape: tuple[int, ...], num_classes: int) -> Array:
    traced = isinstance(labels, jax.core.Tracer)
    if not isinstance(labels, Array):
        labels = np.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer) or labels.shape != shape:
        raise UsageError(
            f"labels must be integer class ids of shape {shape}, not {labels.dtype} of shape {labels.shape}"
        )
    if not traced and labels.size:
        with jax.ensure_compile_time_eval():
            extremes = int(labels.min()), int(labels.max())
        for label in extremes:
            if not IGNORED <= label < num_classes:
                raise UsageError(
                    f"label {label} is not a class: use 0 to {num_classes - 1}, or -1 to ignore a row"
                )
    return jnp.asarray(labels)


@functools.partial(jax.jit, static_argnames=("plan", "smoothing"))
def planned_cross_entropy(
    head: Head, x: Array, labels: Array, constants: Constants, plan: Plan, smoothing: float
) -> Array:
    layout = plan.layout
    device_losses = functools.partial(_device_losses, plan, head, smoothing)

    def losses(table: Rows, x: Array, labels: Array, constants: Constants) -> Array:
        if labels.size == 0:
            return jnp.zeros(labels.shape, constants[0].dtype)
        ids = labels.astype(jnp.int32).reshape(-1)
        fits = (ids.astype(labels.dtype) == labels.reshape(-1)) & ((ids < 0) == (labels.reshape(-1) < 0))
        scored = fits & (ids >= 0) & (ids < head.num_classes)
        # An ignored row may hold anything, and a NaN there would spread through the products.
        c, kept = constants[0], pad_rows(jnp.where(scored, ids, IGNORED), layout.batch_shards, IGNORED)
        origin = lax.stop_gradient(head.from_activations(jnp.zeros(head.dim, c.dtype), c))
        rows = jnp.where(
            kept[:, None] >= 0, pad_rows(x.reshape(-1, head.in_dim), layout.batch_shards), origin
        )
        on_devices = plan.on_each_device(device_losses, head, layout.batch_spec)
        found = on_devices((head.points(rows, c), kept), table, constants)[: labels.size]
        return jnp.where(scored, found, jnp.where(fits & (ids == IGNORED), 0, jnp.nan)).reshape(labels.shape)

    return layout.run(losses, head.table(), x, labels, constants, out_spec=spec_of(x)[:-1])


def _device_losses(
    plan: Plan,
    head: Head,
    smoothing: float,
    batch: tuple[Points, Array],
    shard: Rows,
    constants: Constants,
    first: Array,
) -> Array:
    points, labels = batch
    table, axes = plan.table(head), plan.layout.class_axes
    queries = plan.formula.queries(points, labels)
    rivals, planes = stream(plan.backend, plan.formula, table, queries, shard, constants, first)
    target = planes.scale * head.link.paired(points, planes.time, planes.space) + planes.offset
    target = jnp.where((first <= labels) & (labels < first + table.local_classes), target, 0)

    peak, mass, total = lax.stop_gradient(rivals.peak), rivals.mass, rivals.total
    if axes:
        local_peak, peak = peak, lax.pmax(peak, axes)
        target, mass, total = lax.psum((target, mass * jnp.exp(local_peak - peak), total), axes)

    # softplus(logsumexp(rivals) − target) keeps its accuracy as the target's probability nears 1.
    # The mass is at least 1 unless there is no rival at all.
    loss = jax.nn.softplus((peak - target) + jnp.log(jnp.where(mass == 0, 1, mass)))
    return loss + smoothing * (target - (target + total) / head.num_classes) if smoothing else loss
