"""One training step."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.data.batches import Batch, Chosen
from hypdist.encoders import sums
from hypdist.encoders.bag import sharded_bag
from hypdist.heads.base import Head
from hypdist.kernels.selection import Implementation
from hypdist.losses.sampling import Sample, sample_classes
from hypdist.losses.streamed import streamed_losses
from hypdist.losses.updating import Updated, update_while_scoring
from hypdist.model.blueprint import Blueprint, is_trained
from hypdist.model.module import Model
from hypdist.model.objectives import LossSpec, Scoring
from hypdist.optim import touched_rows
from hypdist.optim.in_place import InPlace
from hypdist.runs.spec import RunSpec
from hypdist.sharding.table import ShardedTable
from hypdist.training import class_texts

_SAMPLING = 2**32 - 1
"""Folded into the seed, to keep the sampled classes apart from the weights' and the dropout's streams."""


class Report(NamedTuple):
    """Of a batch's real rows."""

    examples: Array
    loss: Array  # summed, like the next two
    radius: Array
    capped: Array
    gradient_norm: Array
    c: Array
    spread: Array
    """The share of the encoder's output that differs between rows."""
    signal: Array


class _Rows(NamedTuple):
    """What the loss scores: the batch's rows, and then the further parts of those with very many labels."""

    real: Array
    """Which of the batch's own rows are not padding."""
    owners: Array | None
    labels: Array
    excluded: Array | None
    shares: Array
    """Of its row's loss, for each part."""
    weights: Array
    """Of the batch's mean loss."""

    @classmethod
    def of(cls, batch: Batch, loss: LossSpec) -> _Rows:
        labels, excluded, more = _whole((batch.labels, batch.excluded, batch.overflow))
        real = labels[:, 0] >= 0
        weights = real / jnp.maximum(real.sum(), 1)
        if more is None:
            return cls(real, None, labels, excluded, real, weights)
        owners, labels, shares = loss.in_parts(
            jnp.concatenate([jnp.arange(len(real)), more.owners]),
            jnp.concatenate([labels, more.labels]),
            len(real),
        )
        excluded = None if excluded is None else excluded[owners]
        return cls(real, owners, labels, excluded, shares, weights[owners] * shares)

    def of_parts(self, x: Array) -> Array:
        return x if self.owners is None else x[self.owners]


class _Found(NamedTuple):
    losses: Array
    spread: Array
    figures: list[Array]
    updated: Updated | None = None
    moved: tuple[Head, Array] | None = None


def compiled_step(
    blueprint: Blueprint, run: RunSpec, implementation: Implementation = "auto"
) -> jax.stages.Wrapped:
    """Maps (state, batch, signals) to (state, `Report`), and donates the state.

    `signals` has each device's number of a signal that its process caught, or 0. Passing through the step,
    it reaches all processes at the same point without a collective of its own.
    """

    def step(state: nnx.State, batch: Batch, signals: Array) -> tuple[nnx.State, Report]:
        parts = nnx.merge(blueprint.graph, state)
        model, optimizer, spec, chosen = (
            parts["model"],
            parts["optimizer"],
            parts["model"].spec,
            batch.classes,
        )
        rows = _Rows.of(batch, spec.loss)
        inputs = [batch.features] if chosen is None else [batch.features, chosen.features]
        bag = None if spec.encoder.freeze_encoder else sharded_bag(model.encoder)
        touched: dict[ShardedTable, ArrayLike] = {}
        if bag and not run.updates_in_place:
            touched[bag], bag = _whole(jnp.concatenate([features.ids for features in inputs])), None
        if sample := _sample(run, model.head.num_classes, rows.labels, chosen, optimizer.step[...]):
            touched[model.head] = sample.ids
        # The tables that are updated in place, and so need no gradient from `nnx.grad`.
        fused = spec.fused and run.updates_in_place and chosen is None
        head = InPlace(model, optimizer, model.head) if fused else None
        embedding, entries = bag and InPlace(model, optimizer, bag), bag and bag.weighted(*inputs)
        h = sums.sums(bag, entries, sum(len(one.lengths) for one in inputs)) if bag and entries else None
        named = class_texts.Named.of(chosen, parts["texts"]) if chosen else None

        def mean_loss(model: Model, h: Array | None) -> tuple[Array, _Found]:
            if bag and h is not None:
                h = bag.sized(h)
            else:
                h = jnp.concatenate([model.activations(one, run.data.accumulate) for one in inputs])
            h, moved = h[: len(rows.real)], named.moved(model, h[len(rows.real) :]) if named else None
            x, *figures = model.lifted(h)
            given = moved[0] if moved else model.head, rows.of_parts(x), rows.labels, model.c()
            call = spec.loss.call(Scoring(given, sample, implementation, rows.excluded))
            if head:
                loss, updated = update_while_scoring(call, rows.weights, head.tables, head.update)
                return loss, _Found(updated.losses, _spread(h, rows.real), figures, updated)
            losses = streamed_losses(*call)
            loss = jnp.sum(jnp.where(rows.weights != 0, rows.weights * losses, 0))
            return loss, _Found(losses, _spread(h, rows.real), figures, moved=moved)

        # A user's optimizer may keep any state, and so gets whole tables.
        with touched_rows(model, optimizer, {} if run.optimizer.optimizer == "own" else touched):
            gradient = nnx.grad(mean_loss, argnums=(nnx.DiffState(0, is_trained), 1), has_aux=True)
            (grads, d_h), found = gradient(model, h)
            if named:
                named.keep(model, parts["texts"], *found.moved)
            optimizer.update(model, grads)
        square = jnp.zeros(())
        if head:
            head.commit(found.updated.tables)
            square += found.updated.squared_gradient
            grads = _without(grads, "head", model.head)
        if bag and embedding and entries:
            square += sums.update(bag, embedding, entries, d_h)
            grads = _without(grads, "encoder", bag)
        loss = jnp.sum(jnp.where(rows.weights != 0, rows.shares * found.losses, 0))
        totals = [
            rows.real.sum(),
            loss,
            *(jnp.sum(jnp.where(rows.real, value, 0)) for value in found.figures),
        ]
        length = jnp.sqrt(square + optax.tree.norm(grads, squared=True))
        return nnx.state(parts), Report._make([*totals, length, model.c(), found.spread, signals.max()])

    return jax.jit(step, donate_argnums=0, out_shardings=(blueprint.shardings, P()))


def _whole(tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, P())


def _sample(run: RunSpec, classes: int, labels: Array, chosen: Chosen | None, step: Array) -> Sample | None:
    if not run.model.loss.sampled_classes:
        return None
    if chosen:
        return Sample(*(_whole(values)[:classes] for values in chosen[:2]))
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(run.data.seed), _SAMPLING), step)
    return sample_classes(key, labels, classes, run.model.loss.sampled_classes)


def _spread(h: Array, real: Array) -> Array:
    h, rows = jax.lax.stop_gradient(h).astype(jnp.float32), real[:, None]
    variance, square = jnp.var(h, axis=0, where=rows).sum(), jnp.mean(h * h, axis=0, where=rows).sum()
    return jnp.where(real.sum() > 1, variance / jnp.maximum(square, 1e-30), 1)


def _without(grads: nnx.State, name: str, table: ShardedTable) -> nnx.State:
    """Leaves out a table's gradient of zeros, which XLA would write out in order to measure it."""
    paths = {(name, parameter) for parameter in table.class_dims}
    return nnx.filter_state(grads, lambda path, _: path not in paths)
