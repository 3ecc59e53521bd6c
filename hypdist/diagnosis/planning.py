"""What a training step would hold and send, found by compiling it on arrays that do not exist."""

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


@dataclasses.dataclass(frozen=True)
class Cost:
    """Bytes on each device."""

    mesh: str
    parameters: int
    optimizer_state: int
    temporaries: int
    communicated: int
    """In a step's collectives."""

    @property
    def total(self) -> int:
        return self.parameters + self.optimizer_state + self.temporaries


def abstract_run(spec: RunSpec, classes: int, features: int) -> Record:
    return Record(spec, Classes(range(classes)), spec.model.encoder.planned_featurizer(features))


def compile_step(
    record: Record, mesh: Mesh, implementation: Implementation = "auto", tokens: int = TOKENS_A_TEXT
) -> tuple[jax.stages.Compiled, Blueprint]:
    mesh = with_auto_axes(mesh)
    rows = round_up(record.spec.data.step_rows, mesh.size)

    def split(shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.Array:
        sharding = NamedSharding(mesh, P(mesh.axis_names))
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

    assert record.featurizer is not None
    features: EncoderInput = record.featurizer.outlined(BatchOutline(rows, tokens, mesh.size, split))
    if record.spec.model.encoder.freeze_encoder:
        width = record.featurizer.output_width or record.spec.model.head.dim
        features = Encoded(split((rows, width), jnp.float32))
    batch = Batch(features, split((rows, 1)))
    device = mesh.devices.flat[0]
    autotuner = Autotuner(
        choice=Choice("xla", None, "a CPU only stands in") if device.platform == "cpu" else None
    )
    # Mosaic takes the architecture of a GPU kernel from the default device.
    with jax.set_mesh(mesh), jax.default_device(device), autotuner.active():
        blueprint = training_blueprint(record, mesh)
        step = compiled_step(blueprint, record.spec, implementation)
        return step.lower(blueprint.shapes, batch, split((mesh.size,))).compile(), blueprint


def cost(
    record: Record, mesh: Mesh, implementation: Implementation = "auto", tokens: int = TOKENS_A_TEXT
) -> Cost:
    compiled, blueprint = compile_step(record, mesh, implementation, tokens)
    with jax.set_mesh(blueprint.mesh):
        arrays = blueprint.array_shapes()

    def held(owner: str) -> int:
        counted = (
            name
            for name in arrays
            if name in blueprint.row_axes or re.search(r"encoder\.(body|proj|stem|stages)", name)
        )
        mine = (arrays[name] for name in counted if name.startswith(owner))
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in mine)

    name = "x".join(map(str, mesh.axis_sizes))
    analysis = compiled.memory_analysis()
    assert analysis is not None
    temporaries = analysis.temp_size_in_bytes
    return Cost(name, held("model"), held("optimizer"), temporaries, collective_bytes(compiled))


def suggest(costs: list[Cost], memory: float) -> Cost | None:
    """Of those that leave a tenth of the memory free, the one that sends least."""
    fitting = (cost for cost in costs if cost.total <= 0.9 * memory)
    return min(fitting, key=lambda cost: (cost.communicated, cost.total), default=None)
