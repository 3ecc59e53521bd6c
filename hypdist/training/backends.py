"""A run's backend and tile: autotuning chooses once, and a resumed run keeps what it had."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from hypdist.choices import Json
from hypdist.data.batches import Batch
from hypdist.kernels.autotuning.choices import Autotuner, Choice
from hypdist.kernels.blocks import Shape
from hypdist.kernels.links import Logarithm
from hypdist.kernels.selection import faster_in_bfloat16
from hypdist.kernels.tile import Formula
from hypdist.kernels.workload import Device, Workload
from hypdist.model.blueprint import Blueprint
from hypdist.sharding.peers import on_leader
from hypdist.training.job import Job
from hypdist.training.negatives import step_frequencies
from hypdist.training.rehearsal import Rehearsal
from hypdist.training.step import Report, compiled_step


class TracedStep(NamedTuple):
    advance: Callable[..., tuple[nnx.State, Report]]
    """Maps (state, batch, signals) to (state, `Report`), as `compiled_step` does, on the chosen backend."""
    traced: jax.stages.Traced
    backend: dict[str, Json] | None
    """What autotuning chose, to be stored as `Record.backend`."""
    reason: str | None
    """A line for the terminal that explains the choice, if it is worth telling."""


def traced_step(
    job: Job,
    blueprint: Blueprint,
    example: tuple[Batch, ArrayLike],
    settle: Callable[[], None],
    rehearsal: Rehearsal | None = None,
) -> TracedStep:
    """Traces the step on an `example` of (batch, signals), during which autotuning chooses the backend.

    A resumed run keeps its earlier choice, unless the kind of device or the version of JAX has changed.
    `settle` waits for the programs that compile in the background, which would distort the timings.
    """
    device = blueprint.mesh.devices.flat[0]
    here = {"device": device.device_kind, "jax": jax.__version__}
    earlier = job.saved.backend if job.saved else None
    autotuner = Autotuner(job.logging.cache, settle=settle)
    # `earlier` holds the choice together with the `here` of the session that made it.
    if job.implementation == "auto" and earlier and here.items() <= earlier.items():
        autotuner.choice = Choice.from_json(earlier, "so it did before")
    step = compiled_step(blueprint, job.record.spec, job.implementation, rehearsal)
    frequencies = step_frequencies(job.record, blueprint.mesh)

    def advance(*arguments: object) -> tuple[nnx.State, Report]:
        with autotuner.active():  # A batch of another shape is traced anew, and must get the same choice.
            return step(*arguments, frequencies)

    with autotuner.active():
        traced = step.trace(blueprint.shapes, *example, frequencies)
    choice = autotuner.choice
    if choice is None:
        return TracedStep(advance, traced, earlier, None)
    worth_saying = choice.tile or device.platform != "cpu"
    return TracedStep(
        advance, traced, here | choice.to_json(), f"the loss {choice}" if worth_saying else None
    )


def bfloat16_pays(cache: Path | None, logits: Shape, dim: int) -> bool:
    """Whether bfloat16 products speed up the loss on a CPU, for a step with logits of this shape.

    The first process times one device's shard of the classes, and all processes get its answer.
    """
    device, shards = Device("cpu", "cpu"), jax.device_count()
    work = Shape(logits.rows, -(-logits.classes // shards))
    workload = Workload(
        device, work, dim, Formula(Logarithm()), np.dtype("float32"), devices=device.working_at_once(shards)
    )
    return on_leader(lambda: faster_in_bfloat16(workload, Autotuner(cache)))
