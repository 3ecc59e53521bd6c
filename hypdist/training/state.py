"""A run's state: its model, with an optimizer."""

from __future__ import annotations

import optax
from flax import nnx
from jax.sharding import Mesh

from hypdist import optim
from hypdist.model.blueprint import Blueprint
from hypdist.runs.record import Record


def training_blueprint(record: Record, mesh: Mesh, own: nnx.Module | None = None) -> Blueprint:
    spec = record.spec
    rule = getattr(optim, f"riemannian_{spec.optimizer.optimizer}")(
        optax.linear_schedule(spec.schedule.learning_rate, 0.0, spec.schedule.steps),
        weight_decay=spec.optimizer.weight_decay,
        stochastic_rounding=spec.model.head.table_dtype != "float32",
    )
    return Blueprint(record.new_model, mesh, own, rule)
