"""One training step."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.data.batches import Batch
from hypdist.encoders import sums
from hypdist.encoders.bag import sharded_bag
from hypdist.kernels.selection import Implementation
from hypdist.losses.sampling import sample_classes
from hypdist.losses.streamed import streamed_losses
from hypdist.losses.updating import Updated, update_while_scoring
from hypdist.model.blueprint import Blueprint, is_trained
from hypdist.model.module import Model
from hypdist.model.objectives import Scoring
from hypdist.optim import touched_rows
from hypdist.optim.in_place import InPlace
from hypdist.runs.spec import RunSpec
from hypdist.sharding.table import ShardedTable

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


def compiled_step(
    blueprint: Blueprint, run: RunSpec, implementation: Implementation = "auto"
) -> jax.stages.Wrapped:
    """Maps (state, batch, signals) to (state, `Report`), and donates the state.

    `signals` has each device's number of a signal that its process caught, or 0. Passing through the step,
    it reaches all processes at the same point without a collective of its own.
    """

    def step(state: nnx.State, batch: Batch, signals: Array) -> tuple[nnx.State, Report]:
        both = nnx.merge(blueprint.graph, state)
        labels: Array = jax.lax.with_sharding_constraint(batch.labels, P())
        model, optimizer, real = both["model"], both["optimizer"], labels[:, 0] >= 0
        spec, bag, sample = (
            model.spec,
            None if model.spec.encoder.freeze_encoder else sharded_bag(model.encoder),
            None,
        )
        touched: dict[ShardedTable, ArrayLike] = {}
        if bag and not run.updates_in_place:
            touched[bag], bag = jax.lax.with_sharding_constraint(batch.features.ids, P()), None
        weights, owners, shares = real / jnp.maximum(real.sum(), 1), None, real
        if batch.overflow is not None:
            more = jax.lax.with_sharding_constraint(batch.overflow, P())
            owners, labels, shares = spec.loss.in_parts(
                jnp.concatenate([jnp.arange(len(real)), more.owners]),
                jnp.concatenate([labels, more.labels]),
                len(real),
            )
            weights = weights[owners] * shares
        if spec.loss.sampled_classes:
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(run.data.seed), _SAMPLING), optimizer.step[...]
            )
            sample = sample_classes(key, labels, model.head.num_classes, spec.loss.sampled_classes)
            touched[model.head] = sample.ids
        # The tables that are updated in place, and so need no gradient from `nnx.grad`.
        head = InPlace(model, optimizer, model.head) if spec.fused and run.updates_in_place else None
        embedding = bag and InPlace(model, optimizer, bag)
        entries = bag and bag.weighted(batch.features)
        h = sums.sums(bag, entries, len(real)) if bag and entries else None

        def mean_loss(
            model: Model, h: Array | None
        ) -> tuple[Array, tuple[Array, Array, Array, Array, Updated | None]]:
            h = model.activations(batch.features, run.data.accumulate) if h is None else h
            (x, radius, capped), spread = model.lifted(h), _spread(h, real)
            x = x if owners is None else x[owners]
            call = spec.loss.call(Scoring((model.head, x, labels, model.c()), sample, implementation))
            if head:
                loss, updated = update_while_scoring(call, weights, head.tables, head.update)
                return loss, (updated.losses, spread, radius, capped, updated)
            losses = streamed_losses(*call)
            return jnp.sum(jnp.where(weights != 0, weights * losses, 0)), (
                losses,
                spread,
                radius,
                capped,
                None,
            )

        # A user's optimizer may keep any state, and so gets whole tables.
        with touched_rows(model, optimizer, {} if run.optimizer.optimizer == "own" else touched):
            gradient = nnx.grad(mean_loss, argnums=(nnx.DiffState(0, is_trained), 1), has_aux=True)
            (grads, d_h), (losses, spread, *figures, updated) = gradient(model, h)
            optimizer.update(model, grads)
        square = jnp.zeros(())
        if head:
            head.commit(updated.tables)
            square += updated.squared_gradient
            grads = _without(grads, "head", model.head)
        if bag and embedding and entries:
            square += sums.update(bag, embedding, entries, d_h)
            grads = _without(grads, "encoder", bag)
        loss = jnp.sum(jnp.where(weights != 0, shares * losses, 0))
        totals = [real.sum(), loss, *(jnp.sum(jnp.where(real, value, 0)) for value in figures)]
        length = jnp.sqrt(square + optax.tree.norm(grads, squared=True))
        return nnx.state(both), Report._make([*totals, length, model.c(), spread, signals.max()])

    return jax.jit(step, donate_argnums=0, out_shardings=(blueprint.shardings, P()))


def _spread(h: Array, real: Array) -> Array:
    h, rows = jax.lax.stop_gradient(h).astype(jnp.float32), real[:, None]
    variance, square = jnp.var(h, axis=0, where=rows).sum(), jnp.mean(h * h, axis=0, where=rows).sum()
    return jnp.where(real.sum() > 1, variance / jnp.maximum(square, 1e-30), 1)


def _without(grads: nnx.State, name: str, table: ShardedTable) -> nnx.State:
    """Leaves out a table's gradient of zeros, which XLA would write out in order to measure it."""
    paths = {(name, parameter) for parameter in table.class_dims}
    return nnx.filter_state(grads, lambda path, _: path not in paths)
