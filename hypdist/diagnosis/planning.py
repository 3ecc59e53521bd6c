"""A training step's memory and communication, found by compiling it from shapes alone, with no data."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hypdist.data.batches import Batch
from hypdist.data.classes import Classes
from hypdist.data.features import Encoded, EncoderInput
from hypdist.encoders.featurizer import BatchOutline
from hypdist.kernels.autotuning.choices import Autotuner, Choice
from hypdist.kernels.selection import Implementation
from hypdist.model.blueprint import Blueprint
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding.layout import round_up
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.traffic import collective_bytes
from hypdist.training.state import training_blueprint
from hypdist.training.step import compiled_step

TOKENS_A_TEXT = 32
"""The default for `tokens`: the mean number of tokens in a text, for a pretrained encoder."""

_ENCODER_WEIGHTS = re.compile(r"encoder\.(body|proj|stem|stages)")
"""Matches the names of the encoder arrays that `cost` counts although they are not tables.

These are a pretrained encoder's `body`, a ResNet's `stem` and `stages`, and the `projection` of either.
"""


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a training step costs on one mesh, in bytes on each device."""

    mesh: str
    """The mesh's shape as `--mesh` takes it, such as "2x4"."""
    parameters: int
    """The arrays with a row for each class or feature, and the encoder's weights. Scalars and a few small
    vectors are left out."""
    optimizer_state: int
    """The optimizer's state for those parameters."""
    temporaries: int
    """The scratch memory that XLA reserves for the step."""
    communicated: int
    """The summed size of the results of the step's collectives. It is not part of `total`."""

    @property
    def total(self) -> int:
        return self.parameters + self.optimizer_state + self.temporaries


def abstract_run(spec: RunSpec, classes: int, features: int) -> Record:
    """The record of a run that has no data, only a number of classes and a number of input features."""
    return Record(spec, Classes(range(classes)), spec.model.encoder.planned_featurizer(features))


def compile_step(
    record: Record, mesh: Mesh, implementation: Implementation = "auto", tokens: int = TOKENS_A_TEXT
) -> tuple[jax.stages.Compiled, Blueprint]:
    """Compiles the run's training step for `mesh`, and returns it with the blueprint of its state."""
    mesh = with_auto_axes(mesh)
    rows = round_up(record.spec.data.step_rows, mesh.size)

    def placeholder(shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.Array:
        """An abstract array whose first axis is split over all devices."""
        sharding = NamedSharding(mesh, P(mesh.axis_names))
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

    assert record.featurizer is not None
    # The featurizer knows which arrays its encoder takes, and builds them out of placeholders.
    outline = BatchOutline(rows=rows, row_length=tokens, devices=mesh.size, array=placeholder)
    features: EncoderInput = record.featurizer.outlined(outline)
    if record.spec.model.encoder.freeze_encoder:  # The step then takes the encoder's output, not its input.
        width = record.featurizer.output_width or record.spec.model.head.dim
        features = Encoded(placeholder((rows, width), jnp.float32))
    batch = Batch(features, labels=placeholder((rows, 1)))
    signals = placeholder((mesh.size,))  # For each device, the OS signal that its process caught, or 0.
    device = mesh.devices.flat[0]
    # A plan compiled for CPUs is usually an estimate for accelerators that this machine lacks. Timing the
    # loss on the CPUs would say nothing about those, so fix the choice and skip autotuning.
    untuned_xla = Choice("xla", tile=None, reason="a CPU only stands in")
    autotuner = Autotuner(choice=untuned_xla if device.platform == "cpu" else None)
    # Mosaic, which compiles the Pallas GPU kernels, targets the architecture of the default device.
    with jax.set_mesh(mesh), jax.default_device(device), autotuner.active():
        blueprint = training_blueprint(record, mesh)
        step = compiled_step(blueprint, record.spec, implementation)
        return step.lower(blueprint.shapes, batch, signals).compile(), blueprint


def cost(
    record: Record, mesh: Mesh, implementation: Implementation = "auto", tokens: int = TOKENS_A_TEXT
) -> Cost:
    """Compiles the run's training step for `mesh`, and counts the bytes that each device holds and sends."""
    compiled, blueprint = compile_step(record, mesh, implementation, tokens)
    with jax.set_mesh(blueprint.mesh):
        arrays = blueprint.array_shapes()

    def bytes_of(owner: str) -> int:
        """One device's bytes of the "model" or the "optimizer", counting only tables and encoder weights."""
        size = 0
        for name, array in arrays.items():
            is_table = name in blueprint.row_axes  # It has a row for each class or each feature.
            if name.startswith(owner) and (is_table or _ENCODER_WEIGHTS.search(name)):
                size += math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        return size

    name = "x".join(map(str, mesh.axis_sizes))
    analysis = compiled.memory_analysis()
    assert analysis is not None
    temporaries = analysis.temp_size_in_bytes
    return Cost(name, bytes_of("model"), bytes_of("optimizer"), temporaries, collective_bytes(compiled))


def suggest(costs: list[Cost], memory: float) -> Cost | None:
    """The cost of the mesh that communicates least among those that fit, or None if none fits.

    A mesh fits if it leaves a tenth of `memory` (each device's, in bytes) free.
    """
    fitting = (cost for cost in costs if cost.total <= 0.9 * memory)
    return min(fitting, key=lambda cost: (cost.communicated, cost.total), default=None)
