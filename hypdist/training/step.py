"""One training step."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Batch
from hypdist.losses import cross_entropy
from hypdist.optim import riemannian_adam
from hypdist.training.config import Settings
from hypdist.training.model import Model


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def to_devices(batch: Batch) -> Batch:
    """Splits the rows over every device of the mesh: the encoder is data-parallel over all of them."""
    return jax.device_put(batch, P(jax.sharding.get_abstract_mesh().axis_names))


class Report(NamedTuple):
    """Sums over a batch's real rows."""

    loss: Array
    capped: Array
    examples: Array


class Stepper:
    """A model and its optimizer, split once so that a step pays for no traversal of the module graph."""

    def __init__(self, model: Model, settings: Settings, total_steps: int) -> None:
        schedule = optax.linear_schedule(settings.learning_rate, 0.0, total_steps)
        optimizer = nnx.Optimizer(
            model, riemannian_adam(schedule, weight_decay=settings.weight_decay), wrt=nnx.Param
        )
        model.train()
        self._settings = settings
        both: Any = nnx.Dict(model=model, optimizer=optimizer)
        self._graph, self.state = nnx.split(both)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state)
        self._step = jax.jit(self._update, donate_argnums=0, out_shardings=(shardings, None))

    @property
    def model(self) -> Model:
        """A view of the current weights, valid until the next step."""
        return nnx.merge(self._graph, self.state, copy=True)["model"]

    def check(self, batch: Batch) -> None:
        """Traces the step, which raises any error of shape before anything is written."""
        self._step.trace(self.state, to_devices(batch))

    def __call__(self, batch: Batch) -> Report:
        self.state, report = self._step(self.state, to_devices(batch))
        return report

    def _update(self, state: Any, batch: Batch) -> tuple[Any, Report]:
        settings, real = self._settings, batch.labels >= 0

        def mean_loss(model: Model) -> tuple[Array, Report]:
            x, capped = model.encode(batch.features)
            losses = cross_entropy(
                model.head,
                x,
                batch.labels,
                model.c(),
                label_smoothing=settings.label_smoothing,
                logit_scale=model.logit_scale,
                precision=settings.precision,
                implementation=settings.implementation,
            )
            report = Report(losses.sum(), jnp.sum(capped & real), real.sum())
            return report.loss / jnp.maximum(report.examples, 1), report

        both = nnx.merge(self._graph, state)
        grads, report = nnx.grad(mean_loss, has_aux=True)(both["model"])
        both["optimizer"].update(both["model"], grads)
        return nnx.state(both), report
