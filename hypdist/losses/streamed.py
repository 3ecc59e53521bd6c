"""The pass that every loss makes: each device scores its classes, and a few numbers a row come back."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.stream import Inputs, Walk, stream
from hypdist.kernels.tile import Planes, Summary
from hypdist.losses.labels import IGNORED, checked_exclusions, checked_labels, label_sets
from hypdist.losses.margins import Margin
from hypdist.losses.plan import LOG_WEIGHT, Constants, Plan
from hypdist.losses.sampling import Sample
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of
from hypdist.sharding.rows import positions


class Terms(NamedTuple):
    """What a row's loss is made from."""

    rivals: Summary
    """Of all the classes but its first label."""
    first: Array
    """Its first label's logit."""
    others: Array
    """The sum of the logits of its further labels."""
    labels: Array
    """How many labels it has."""
    excluded: Array
    """How many classes it leaves out."""

    def over(self, axes: tuple[str, ...]) -> Terms:
        """Those of all the classes, from each shard's."""
        peak, mass, total = lax.stop_gradient(self.rivals.peak), self.rivals.mass, self.rivals.total
        if not axes:
            return self._replace(rivals=Summary(peak, mass, total))
        highest = lax.pmax(peak, axes)
        mass, total, *rest = lax.psum((mass * jnp.exp(peak - highest), total, *self[1:]), axes)
        return Terms(Summary(highest, mass, total), *rest)


class Objective(abc.ABC):
    scores_unlabelled: ClassVar[bool]
    """Whether a row with no label has a loss."""
    additive: ClassVar[bool]
    """Whether the rivals only add their `total` to the loss, so that its gradient need not wait for them."""
    margin: Margin = Margin()

    @abc.abstractmethod
    def __call__(self, terms: Terms) -> Array:
        """Each row's loss."""


class Targets(NamedTuple):
    """Class ids, with −1 for none."""

    ids: Array
    excluded: Array | None

    @classmethod
    def checked(cls, labels: ArrayLike, exclude: ArrayLike | None, x: Array, head: Head) -> Targets:
        sizes = x.shape[:-1], head.num_classes
        return cls(checked_labels(labels, *sizes), checked_exclusions(exclude, *sizes))

    def flat(self, rows: int) -> Targets:
        return jax.tree.map(lambda ids: ids.reshape(rows, -1), self)


class Call(NamedTuple):
    """A loss's checked arguments.

    With a sample, `head` has the sampled classes alone, and `labels` are still ids among all classes.
    """

    head: Head
    x: Array
    labels: Targets
    constants: Constants
    sample: Sample | None
    plan: Plan
    objective: Objective


class Scored(NamedTuple):
    """A batch's labels, and which of its rows count."""

    targets: Targets
    """(rows, width) each, without repeats."""
    scored: Array
    valid: Array

    @classmethod
    def of(cls, labels: Targets, head: Head, objective: Objective) -> Scored:
        (ids, valid), excluded = label_sets(labels.ids, head.num_classes), labels.excluded
        if excluded is not None:  # A row's label is never left out.
            excluded = jnp.where((excluded[:, :, None] == ids[:, None]).any(axis=2), IGNORED, excluded)
            excluded, in_range = label_sets(excluded, head.num_classes)
            ids, valid = jnp.where(in_range[:, None], ids, IGNORED), valid & in_range
        return cls(Targets(ids, excluded), valid if objective.scores_unlabelled else ids[:, 0] >= 0, valid)

    def batch(self, head: Head, x: Array, c: Array, shards: int) -> tuple[Points, Targets]:
        """The points and labels of x, flat, and padded to split into `shards`."""
        # An ignored row may hold anything, and a NaN there would spread through the products.
        origin = lax.stop_gradient(head.from_activations(jnp.zeros(head.dim, c.dtype), c))
        rows = jnp.where(
            pad_rows(self.scored, shards)[:, None], pad_rows(x.reshape(-1, head.in_dim), shards), origin
        )
        return head.points(rows, c), jax.tree.map(lambda ids: pad_rows(ids, shards, IGNORED), self.targets)

    def losses(self, found: Array) -> Array:
        return jnp.where(self.scored, found[: len(self.valid)], jnp.where(self.valid, 0, jnp.nan))


@functools.partial(jax.jit, static_argnames=("plan", "objective", "finish"))
def streamed_losses(
    head: Head,
    x: Array,
    labels: Targets,
    constants: Constants,
    sample: Sample | None,
    plan: Plan,
    objective: Objective,
    finish: Callable[[Array, Terms], Any] | None = None,
) -> Any:
    """The losses of a `Call`; or what `finish` makes of them and their terms, with a number for each row."""
    layout, shape, size = plan.layout, x.shape[:-1], math.prod(x.shape[:-1])

    def device_losses(
        batch: tuple[Points, Targets], shard: Rows, constants: Constants, start: Array
    ) -> Array:
        walk = plan.walk(head)
        rivals, targets = stream(walk, walk_inputs(walk, *batch, constants, start), shard)
        terms = shard_terms(walk, objective.margin, *batch, start, rivals, targets)
        found = objective(terms := terms.over(layout.class_axes))
        return finish(found, terms) if finish else found

    def losses(table: Rows, x: Array, labels: Targets, constants: Constants, sample: Sample | None) -> Array:
        if size == 0:
            none = jnp.zeros(shape, constants.c.dtype)
            return finish(none, Terms(Summary.empty(none), none, none, none, none)) if finish else none
        labels = labels.flat(size)
        if sample is not None:
            found = jax.tree.map(functools.partial(positions, sample.ids), labels)
            lacking = (found.ids < 0) & (labels.ids != IGNORED)
            labels = found._replace(ids=jnp.where(lacking, head.num_classes, found.ids))
            table = table | {LOG_WEIGHT: pad_rows(sample.log_weights, layout.class_shards)}
        rows = Scored.of(labels, head, objective)
        batch = rows.batch(head, x, constants.c, layout.batch_shards)
        found = plan.on_each_device(device_losses, head, layout.batch_spec)(batch, table, constants)
        return jax.tree.map(lambda one: rows.losses(one).reshape(shape), found)

    return layout.run(losses, head.table(), x, labels, constants, sample, out_spec=spec_of(x)[:-1])


def walk_inputs(walk: Walk, points: Points, labels: Targets, constants: Constants, start: Array) -> Inputs:
    queries = walk.formula.queries(points, labels.ids[:, 0], labels.excluded)
    return Inputs(queries, labels.ids.reshape(-1), constants, start)


def shard_terms(
    walk: Walk, margin: Margin, points: Points, given: Targets, start: Array, rivals: Summary, targets: Planes
) -> Terms:
    """The terms of the classes from `start` on, given the planes of the labels."""

    def among_them(ids: Array) -> Array:
        return (start <= ids) & (ids < start + walk.table.local_classes)

    formula, (labels, excluded) = walk.formula, given
    planes = jax.tree.map(lambda leaf: leaf.reshape(*labels.shape, *leaf.shape[1:]), targets)
    here = among_them(labels)

    own = jax.tree.map(lambda leaf: leaf[:, 0], planes)
    first = margin.logit(formula.link, points, own)
    # The further labels stay among the rivals, so they are scored as the tiles scored them.
    further = formula.paired_logits(
        formula.queries(points, labels[:, 0]), jax.tree.map(lambda leaf: leaf[:, 1:], planes)
    )
    return Terms(
        rivals,
        jnp.where(here[:, 0], first, 0),
        jnp.sum(jnp.where(here[:, 1:], further, 0), axis=1),
        jnp.sum(here, axis=1, dtype=first.dtype),
        jnp.zeros_like(first) if excluded is None else among_them(excluded).sum(axis=1, dtype=first.dtype),
    )
