"""The computation that all losses share.

Each device reduces its own classes to a few numbers for each row (`Terms`). Those are combined across
devices, and an `Objective` turns them into the row's loss.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.stream import ShardInputs, Walk, stream
from hypdist.kernels.tile import Planes, Summary
from hypdist.losses.flattening import Flattening
from hypdist.losses.labels import IGNORED, checked_exclusions, checked_labels, exclusion_sets, label_sets
from hypdist.losses.margins import Margin
from hypdist.losses.plan import LOG_WEIGHT, Constants, LossPlan
from hypdist.losses.sampling import Sample
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of
from hypdist.sharding.rows import positions


class Terms(NamedTuple):
    """The numbers that a row's loss is made from. Each array is (rows,).

    A row's "first label" is the one that `label_sets` puts in column 0. It is left out of the kernels' sums
    and scored apart, at full precision and with any margin. The row's "further labels", if it has several,
    stay in those sums like any other class.
    """

    other_classes: Summary
    """Over all classes but the first label and the excluded ones: the largest logit (`peak`),
    Σ exp(logit − peak) (`mass`), and `total`, which is Σ logit with label smoothing, Σ softplus(logit)
    for the binary loss, and otherwise 0."""
    first_label: Array
    """The logit of the first label."""
    further_labels: Array
    """The sum of the logits of the further labels."""
    num_labels: Array
    num_excluded: Array

    def all_reduce(self, axes: tuple[str, ...]) -> Terms:
        """Combines each shard's terms over the mesh axes `axes`, into the terms of all classes."""
        peak, mass, total = self.other_classes
        peak = lax.stop_gradient(peak)  # It only keeps exp in range: the loss does not depend on it.
        if not axes:
            return self._replace(other_classes=Summary(peak, mass, total))
        highest = lax.pmax(peak, axes)
        mass = mass * jnp.exp(peak - highest)  # Now all shards' masses are relative to the same peak.
        label_terms = self.first_label, self.further_labels, self.num_labels, self.num_excluded
        mass, total, label_terms = lax.psum((mass, total, label_terms), axes)
        return Terms(Summary(highest, mass, total), *label_terms)


class Objective(abc.ABC):
    """The formula that turns a row's `Terms` into its loss."""

    scores_unlabelled: ClassVar[bool]
    """Whether a row with no label has a loss."""
    additive: ClassVar[bool]
    """Whether the loss is `other_classes.total` plus terms of the labels alone.

    Its gradient then does not depend on that total, so `update_while_scoring` skips the forward pass.
    """
    margin: Margin = Margin()

    @abc.abstractmethod
    def __call__(self, terms: Terms) -> Array:
        """Each row's loss."""


class Targets(NamedTuple):
    """Each row's labels and excluded classes, as class ids padded with −1."""

    ids: Array
    excluded: Array | None

    @classmethod
    def checked(cls, labels: ArrayLike, exclude: ArrayLike | None, x: Array, head: Head) -> Targets:
        sizes = x.shape[:-1], head.num_classes
        return cls(checked_labels(labels, *sizes), checked_exclusions(exclude, *sizes))

    def flat(self, rows: Flattening) -> Targets:
        """Reshapes both arrays to (rows, width)."""
        return jax.tree.map(rows.flatten, self)


class Call(NamedTuple):
    """A loss's checked arguments.

    With a sample, `head` has the sampled classes alone, and `labels` are still ids among all classes.
    """

    head: Head
    x: Array
    labels: Targets
    constants: Constants
    sample: Sample | None
    plan: LossPlan
    objective: Objective


class ScoredRows(NamedTuple):
    """A batch's labels, and which of its rows have a loss."""

    targets: Targets
    """The labels and exclusions, (rows, width) each, without repeats."""
    scored: Array
    """Whether each row has a loss."""
    valid: Array
    """Whether all of each row's ids are in range."""

    @classmethod
    def of(cls, labels: Targets, head: Head, objective: Objective) -> ScoredRows:
        ids, valid = label_sets(labels.ids, head.num_classes)
        excluded = labels.excluded
        if excluded is not None:
            excluded, in_range = exclusion_sets(excluded, ids, head.num_classes)
            ids = jnp.where(in_range[:, None], ids, IGNORED)
            valid = valid & in_range
        scored = valid if objective.scores_unlabelled else ids[:, 0] >= 0
        return cls(Targets(ids, excluded), scored, valid)

    def batch(self, head: Head, x: Array, c: Array, shards: int) -> tuple[Points, Targets]:
        """Converts x (rows, in_dim) to points, and pads them and the targets to a multiple of `shards`."""
        # A row with no loss is replaced by the origin: it may hold a NaN, which the products would spread.
        origin = lax.stop_gradient(head.from_activations(jnp.zeros(head.dim, c.dtype), c))
        scored = pad_rows(self.scored, shards)[:, None]
        rows = jnp.where(scored, pad_rows(x, shards), origin)
        points = head.points(rows, c)
        return points, jax.tree.map(lambda ids: pad_rows(ids, shards, IGNORED), self.targets)

    def losses(self, padded: Array) -> Array:
        """Drops the padding from the rows' losses, and gives ignored rows 0 and invalid ones NaN."""
        losses = padded[: len(self.valid)]
        unscored_losses = jnp.where(self.valid, 0, jnp.nan)
        return jnp.where(self.scored, losses, unscored_losses)


@functools.partial(jax.jit, static_argnames=("plan", "objective", "finish"))
def streamed_losses(
    head: Head,
    x: Array,
    labels: Targets,
    constants: Constants,
    sample: Sample | None,
    plan: LossPlan,
    objective: Objective,
    finish: Callable[[Array, Terms], Any] | None = None,
) -> Any:
    """Computes each row's loss from the fields of a `Call`.

    To return more than the losses, pass `finish(losses, terms)`, which gives a pytree of (rows,) arrays.
    Each is masked and reshaped as the losses would be.
    """
    layout = plan.layout

    def device_losses(
        batch: tuple[Points, Targets], shard: Rows, constants: Constants, start: Array
    ) -> Array:
        walk = plan.walk(head)
        other_classes, label_planes = stream(walk, walk_inputs(walk, *batch, constants, start), shard)
        terms = shard_terms(walk, objective.margin, *batch, start, other_classes, label_planes)
        terms = terms.all_reduce(layout.class_axes)
        row_losses = objective(terms)
        return finish(row_losses, terms) if finish else row_losses

    def losses(table: Rows, x: Array, labels: Targets, constants: Constants, sample: Sample | None) -> Array:
        if x.size == 0:
            empty = jnp.zeros(x.shape[:-1], constants.c.dtype)
            return finish(empty, Terms(Summary.empty(empty), empty, empty, empty, empty)) if finish else empty
        labels = labels.flat(plan.rows)
        if sample is not None:
            # `head` has only the sampled classes, so class ids become positions in the sample. A label that
            # is not in the sample gets a position out of range, which makes its row's loss NaN.
            in_sample = jax.tree.map(functools.partial(positions, sample.ids), labels)
            missing = (in_sample.ids < 0) & (labels.ids != IGNORED)
            labels = in_sample._replace(ids=jnp.where(missing, head.num_classes, in_sample.ids))
            table = table | {LOG_WEIGHT: pad_rows(sample.log_weights, layout.class_shards)}
        rows = ScoredRows.of(labels, head, objective)
        batch = rows.batch(head, plan.rows.flatten(x), constants.c, layout.batch_shards)
        results = plan.on_each_device(device_losses, head, layout.batch_spec)(batch, table, constants)
        return jax.tree.map(lambda padded: plan.rows.restore(rows.losses(padded)), results)

    return layout.run(losses, head.table(), x, labels, constants, sample, out_spec=spec_of(x)[:-1])


def walk_inputs(
    walk: Walk, points: Points, labels: Targets, constants: Constants, start: Array
) -> ShardInputs:
    """Packs a device's rows for the kernels. `start` is the id of its first class."""
    queries = walk.formula.queries(points, labels.ids[:, 0], labels.excluded)
    return ShardInputs(queries, labels.ids.reshape(-1), constants, start)


def shard_terms(
    walk: Walk,
    margin: Margin,
    points: Points,
    targets: Targets,
    start: Array,
    other_classes: Summary,
    label_planes: Planes,
) -> Terms:
    """Computes the `Terms` of the shard whose first class is `start`. Labels on other shards add zeros.

    `label_planes` has one class for each of the flattened label ids: (rows · width, ...).
    """

    def in_shard(ids: Array) -> Array:
        return (start <= ids) & (ids < start + walk.table.local_classes)

    formula = walk.formula
    labels, excluded = targets
    planes = jax.tree.map(lambda leaf: leaf.reshape(*labels.shape, *leaf.shape[1:]), label_planes)
    here = in_shard(labels)

    first_planes = jax.tree.map(lambda leaf: leaf[:, 0], planes)
    first = formula.capped(margin.logit(formula.link, points, first_planes), first_planes)
    # The further labels' logits are also inside `other_classes`. Round them as the kernels did there, so
    # that the two copies cancel in the loss.
    queries = formula.queries(points, labels[:, 0])
    further = formula.paired_logits(queries, jax.tree.map(lambda leaf: leaf[:, 1:], planes))
    terms = Terms(
        other_classes,
        first_label=jnp.where(here[:, 0], first, 0),
        further_labels=jnp.sum(jnp.where(here[:, 1:], further, 0), axis=1),
        num_labels=jnp.sum(here, axis=1, dtype=first.dtype),
        num_excluded=jnp.zeros_like(first),
    )
    if excluded is None:
        return terms
    return terms._replace(num_excluded=in_shard(excluded).sum(axis=1, dtype=first.dtype))
