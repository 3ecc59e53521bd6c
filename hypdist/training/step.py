"""One training step."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Batch
from hypdist.losses.binary import binary_call
from hypdist.losses.sampling import Sample, sample_classes
from hypdist.losses.softmax import softmax_call
from hypdist.losses.streamed import Call, streamed_losses
from hypdist.losses.updating import update_while_scoring
from hypdist.optim import touched_rows
from hypdist.optim.in_place import InPlace
from hypdist.sharding.table import ShardedTable
from hypdist.training import bags
from hypdist.training.config import Config, Implementation
from hypdist.training.model import Model
from hypdist.training.state import Blueprint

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
    signal: Array


def compiled_step(blueprint: Blueprint, implementation: Implementation | None = None) -> Any:
    """Maps (state, batch, signals) to (state, `Report`), and donates the state.

    `signals` has each device's number of a signal that its process caught, or 0. Passing through the step,
    it reaches all processes at the same point without a collective of its own.
    """
    record, config = blueprint.record, blueprint.record.config
    config = dataclasses.replace(config, implementation=implementation or config.implementation)

    def step(state: nnx.State, batch: Batch, signals: Array) -> tuple[nnx.State, Report]:
        both = nnx.merge(blueprint.graph, state)
        batch = batch._replace(labels=jax.lax.with_sharding_constraint(batch.labels, P()))
        model, optimizer, real = both["model"], both["optimizer"], batch.labels[:, 0] >= 0
        touched, sample = {}, None
        if config.negatives:
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(config.seed), _SAMPLING), optimizer.step[...]
            )
            sample = sample_classes(key, batch.labels, model.head.num_classes, config.negatives)
            touched[model.head] = sample.ids
        # The tables that are updated in place, and so need no gradient from `nnx.grad`.
        head = InPlace(model, optimizer, model.head) if record.fused else None
        embedding = InPlace(model, optimizer, model.encoder) if record.sparse_embedding else None
        entries = embedding and model.encoder.weighted(batch.features)
        h = entries and bags.sums(model.encoder, entries, len(real))

        def mean_loss(model: Model, h: Array | None) -> tuple[Array, Any]:
            x, radius, capped = model.lifted(model.encoder(batch.features) if h is None else h)
            call, weights = _loss(config, model, x, batch.labels, sample), real / jnp.maximum(real.sum(), 1)
            if head:
                loss, updated = update_while_scoring(call, weights, head.tables, head.update)
                return loss, (updated.losses, radius, capped, updated)
            losses = streamed_losses(*call)
            return jnp.sum(jnp.where(real, weights * losses, 0)), (losses, radius, capped, None)

        with touched_rows(model, optimizer, touched):
            (grads, d_h), (*figures, updated) = nnx.grad(mean_loss, argnums=(0, 1), has_aux=True)(model, h)
            optimizer.update(model, grads)
        square = jnp.zeros(())
        if head:
            head.commit(updated.tables)
            square += updated.squared_gradient
            grads = _without(grads, "head", model.head)
        if embedding and entries:
            square += bags.update(model.encoder, embedding, entries, d_h)
            grads = _without(grads, "encoder", model.encoder)
        sums = (jnp.sum(jnp.where(real, value, 0)) for value in (1, *figures))
        length = jnp.sqrt(square + optax.tree.norm(grads, squared=True))
        return nnx.state(both), Report._make([*sums, length, model.c(), signals.max()])

    return jax.jit(step, donate_argnums=0, out_shardings=(blueprint.shardings, P()))


def _loss(config: Config, model: Model, x: Array, labels: Array, sample: Sample | None) -> Call:
    inputs = model.head, x, labels, model.c()
    options: dict[str, Any] = {"precision": config.precision, "implementation": config.implementation}
    options["logit_scale"] = model.logit_scale
    if model.logit_bias is None:
        return softmax_call(*inputs, sample=sample, label_smoothing=config.label_smoothing, **options)
    return binary_call(*inputs, logit_bias=model.logit_bias, **options)


def _without(grads: nnx.State, name: str, table: ShardedTable) -> nnx.State:
    """Leaves out a table's gradient of zeros, which XLA would write out in order to measure it."""
    paths = {(name, parameter) for parameter in table.class_dims}
    return nnx.filter_state(grads, lambda path, _: path not in paths)
