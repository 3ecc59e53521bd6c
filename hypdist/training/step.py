"""One training step."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Batch
from hypdist.losses import binary_cross_entropy, cross_entropy, sample_classes
from hypdist.optim import touched_rows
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


def compiled_step(blueprint: Blueprint) -> Any:
    """Maps (state, batch, signals) to (state, `Report`), and donates the state.

    `signals` has each device's number of a signal that its process caught, or 0. Passing through the step,
    it reaches all processes at the same point without a collective of its own.
    """
    record, config = blueprint.record, blueprint.record.config

    def step(state: nnx.State, batch: Batch, signals: Array) -> tuple[nnx.State, Report]:
        both = nnx.merge(blueprint.graph, state)
        model, optimizer, real = both["model"], both["optimizer"], batch.labels[:, 0] >= 0
        touched, sample = {}, None
        if config.negatives:
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(config.seed), _SAMPLING), optimizer.step[...]
            )
            sample = sample_classes(key, batch.labels, model.head.num_classes, config.negatives)
            touched[model.head] = sample.ids
        if record.sparse_embedding:
            touched[model.encoder] = batch.features.ids

        def mean_loss(model: Model) -> tuple[Array, list[Array]]:
            x, radius, capped = model.measured(batch.features)
            inputs = model.head, x, batch.labels, model.c()
            options: dict[str, Any] = {"precision": config.precision, "implementation": config.implementation}
            options["logit_scale"] = model.logit_scale
            if model.logit_bias is None:
                losses = cross_entropy(
                    *inputs, sample=sample, label_smoothing=config.label_smoothing, **options
                )
            else:
                losses = binary_cross_entropy(*inputs, logit_bias=model.logit_bias, **options)
            sums = [jnp.sum(jnp.where(real, value, 0)) for value in (1, losses, radius, capped)]
            return sums[1] / jnp.maximum(sums[0], 1), sums

        with touched_rows(model, optimizer, touched):
            grads, sums = nnx.grad(mean_loss, has_aux=True)(model)
            optimizer.update(model, grads)
        report = Report._make([*sums, optax.tree.norm(grads), model.c(), signals.max()])
        return nnx.state(both), report

    return jax.jit(step, donate_argnums=0, out_shardings=(blueprint.shardings, P()))
