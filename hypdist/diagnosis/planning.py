"""What a training step would hold and send, found by compiling it on arrays that do not exist."""

from __future__ import annotations

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hypdist.data.batches import Batch
from hypdist.data.classes import Classes
from hypdist.data.columns import Columns
from hypdist.data.features import Packed
from hypdist.kernels.selection import Implementation
from hypdist.model.blueprint import Blueprint
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding.layout import round_up
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.traffic import collective_bytes
from hypdist.training.state import training_blueprint
from hypdist.training.step import compiled_step

FEATURES_A_ROW = 32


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
    return Record(spec, Classes(range(classes)), Columns(range(features), [], None, None))


def compile_step(
    record: Record, mesh: Mesh, implementation: Implementation = "auto"
) -> tuple[jax.stages.Compiled, Blueprint]:
    mesh = with_auto_axes(mesh)
    rows = round_up(record.spec.data.batch_size, mesh.size)

    def split(shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.Array:
        sharding = NamedSharding(mesh, P(mesh.axis_names))
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

    entries = (rows * FEATURES_A_ROW,)
    batch = Batch(Packed(split(entries), split(entries, jnp.float32), split((rows,))), split((rows, 1)))
    with jax.set_mesh(mesh):
        blueprint = training_blueprint(record, mesh)
        step = compiled_step(blueprint, record.spec.data.seed, implementation)
        return step.lower(blueprint.shapes, batch, split((mesh.size,))).compile(), blueprint


def cost(record: Record, mesh: Mesh, implementation: Implementation = "auto") -> Cost:
    compiled, blueprint = compile_step(record, mesh, implementation)
    with jax.set_mesh(blueprint.mesh):
        arrays = blueprint.array_shapes()

    def held(owner: str) -> int:
        mine = (
            array for name, array in arrays.items() if name.startswith(owner) and name in blueprint.row_axes
        )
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
