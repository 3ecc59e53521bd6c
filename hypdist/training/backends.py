"""A run's back end: "auto" decides once, and a resumed run keeps what it had."""

from __future__ import annotations

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from hypdist.data.batches import Batch
from hypdist.kernels import verdicts
from hypdist.kernels.selection import Implementation
from hypdist.model.blueprint import Blueprint
from hypdist.training.job import Job
from hypdist.training.step import compiled_step


class Chosen(NamedTuple):
    advance: jax.stages.Wrapped
    """From `compiled_step`."""
    traced: jax.stages.Traced
    backend: dict[str, str] | None
    """For the record."""
    reason: str | None
    """For the log, where there was a choice."""


def traced_step(job: Job, blueprint: Blueprint, example: tuple[Batch, ArrayLike]) -> Chosen:
    """A verdict holds for one kind of device and one version of JAX. On others the run gets a new one."""
    earlier = job.saved and job.saved.backend
    here = {"device": blueprint.mesh.devices.flat[0].device_kind, "jax": jax.__version__}
    kept: Implementation | None = None
    if job.implementation == "auto" and earlier and here.items() <= earlier.items():
        kept = "xla" if earlier["implementation"] == "xla" else "pallas"
    advance = compiled_step(blueprint, job.record.spec, kept or job.implementation)
    with verdicts.listening(job.books.cache) as heard:
        traced = advance.trace(blueprint.shapes, *example)
    if not heard:
        reason = (
            kept and f"the loss runs on {'XLA' if kept == 'xla' else 'the fused kernel'}, as it did before"
        )
        return Chosen(advance, traced, earlier or None, reason)
    backend = here | {"implementation": "pallas" if heard[-1].kernel else "xla"}
    return Chosen(advance, traced, backend, str(heard[-1]))
