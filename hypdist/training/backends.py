"""A run's back end: "auto" decides once, and a resumed run keeps what it had."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from hypdist.kernels import verdicts
from hypdist.training.record import Record
from hypdist.training.state import Blueprint
from hypdist.training.step import compiled_step


class Chosen(NamedTuple):
    advance: Any
    """From `compiled_step`."""
    traced: jax.stages.Traced
    backend: dict[str, str] | None
    """For the record."""
    reason: str | None
    """For the log, where there was a choice."""


def traced_step(blueprint: Blueprint, example: tuple[Any, ...], saved: Record | None) -> Chosen:
    """A verdict holds for one kind of device and one version of JAX. On others the run gets a new one."""
    config, earlier = blueprint.record.config, saved and saved.backend
    here = {"device": blueprint.mesh.devices.flat[0].device_kind, "jax": jax.__version__}
    kept: Any = None
    if config.implementation == "auto" and earlier and here.items() <= earlier.items():
        kept = earlier["implementation"]
    advance = compiled_step(blueprint, kept)
    with verdicts.listening(config.cache) as heard:
        traced = advance.trace(blueprint.shapes, *example)
    if not heard:
        reason = (
            kept and f"the loss runs on {'XLA' if kept == 'xla' else 'the fused kernel'}, as it did before"
        )
        return Chosen(advance, traced, earlier or None, reason)
    backend = here | {"implementation": "pallas" if heard[-1].kernel else "xla"}
    return Chosen(advance, traced, backend, str(heard[-1]))
