"""The pass that every loss makes: each device scores its classes, and a few numbers a row come back."""

from __future__ import annotations

import abc
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.stream import stream
from hypdist.kernels.tile import Summary
from hypdist.losses.labels import IGNORED, label_sets
from hypdist.losses.plan import LOG_WEIGHT, Constants, Plan
from hypdist.losses.sampling import Sample
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of
from hypdist.sharding.rows import positions


class Objective(abc.ABC):
    scores_unlabelled: ClassVar[bool]
    """Whether a row with no label has a loss."""

    @abc.abstractmethod
    def __call__(self, rivals: Summary, first: Array, others: Array, count: Array) -> Array:
        """Each row's loss. `first` is its first label's logit, and `rivals` sums up all the other classes.

        `others` is the sum of the logits of its further labels, and `count` the number of all its labels.
        """


@functools.partial(jax.jit, static_argnames=("plan", "objective"))
def streamed_losses(
    head: Head,
    x: Array,
    labels: Array,
    constants: Constants,
    sample: Sample | None,
    plan: Plan,
    objective: Objective,
) -> Array:
    """With a sample, `head` has the sampled classes alone, and `labels` are still ids among all classes."""
    layout, shape, size = plan.layout, x.shape[:-1], math.prod(x.shape[:-1])
    device_losses = functools.partial(_device_losses, plan, head, objective)

    def losses(table: Rows, x: Array, labels: Array, constants: Constants, sample: Sample | None) -> Array:
        if size == 0:
            return jnp.zeros(shape, constants.c.dtype)
        labels = labels.reshape(size, -1)
        if sample is not None:
            found = positions(sample.ids, labels)
            labels = jnp.where((found < 0) & (labels != IGNORED), head.num_classes, found)
            table = table | {LOG_WEIGHT: pad_rows(sample.log_weights, layout.class_shards)}
        ids, valid = label_sets(labels, head.num_classes)
        scored = valid if objective.scores_unlabelled else ids[:, 0] >= 0
        # An ignored row may hold anything, and a NaN there would spread through the products.
        origin = lax.stop_gradient(head.from_activations(jnp.zeros(head.dim, constants.c.dtype), constants.c))
        rows = jnp.where(
            pad_rows(scored, layout.batch_shards)[:, None],
            pad_rows(x.reshape(-1, head.in_dim), layout.batch_shards),
            origin,
        )
        batch = head.points(rows, constants.c), pad_rows(ids, layout.batch_shards, IGNORED)
        found = plan.on_each_device(device_losses, head, layout.batch_spec)(batch, table, constants)[:size]
        return jnp.where(scored, found, jnp.where(valid, 0, jnp.nan)).reshape(shape)

    return layout.run(losses, head.table(), x, labels, constants, sample, out_spec=spec_of(x)[:-1])


def _device_losses(
    plan: Plan,
    head: Head,
    objective: Objective,
    batch: tuple[Points, Array],
    shard: Rows,
    constants: Constants,
    start: Array,
) -> Array:
    points, labels = batch
    table, axes = plan.table(head), plan.layout.class_axes
    queries = plan.formula.queries(points, labels[:, 0])
    rivals, planes = stream(
        plan.backend, plan.formula, table, queries, labels.reshape(-1), shard, constants, start
    )
    planes = jax.tree.map(lambda leaf: leaf.reshape(*labels.shape, *leaf.shape[1:]), planes)
    here = (start <= labels) & (labels < start + table.local_classes)

    own = jax.tree.map(lambda leaf: leaf[:, 0], planes)
    first = jnp.where(here[:, 0], own.scale * head.link.paired(points, own.time, own.space) + own.offset, 0)
    # The further labels stay among the rivals, so they are scored as the tiles scored them.
    further = plan.formula.paired_logits(queries, jax.tree.map(lambda leaf: leaf[:, 1:], planes))
    others = jnp.sum(jnp.where(here[:, 1:], further, 0), axis=1)

    peak, mass, total = lax.stop_gradient(rivals.peak), rivals.mass, rivals.total
    count = jnp.sum(here, axis=1, dtype=first.dtype)
    if axes:
        local_peak, peak = peak, lax.pmax(peak, axes)
        mass *= jnp.exp(local_peak - peak)
        first, others, count, mass, total = lax.psum((first, others, count, mass, total), axes)
    return objective(Summary(peak, mass, total), first, others, count)
