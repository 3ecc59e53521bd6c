"""The TPU backend. It reshapes a block's arrays to (tiles, tile size, …), and one launch visits every tile.

A tile's logits never leave VMEM, the chip's own memory.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Shape, stack, stack_cotangent, stack_queries, unstack
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary
from hypdist.kernels.tpu import launches


@dataclasses.dataclass(frozen=True)
class Tpu(Backend):
    tile: Shape = Shape(256, 512)  # noqa: RUF009
    interpret: Any = False
    """As for `pallas_call`."""

    @property
    def name(self) -> str:
        return "pallas-tpu"

    @property
    def tracks_varying_axes(self) -> bool:
        # Only `interpret=True` cannot. The TPU interpreter, which `InterpretParams` selects, can.
        return self.interpret is not True

    def _stacks(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array
    ) -> tuple[Queries, Planes, Array]:
        if formula.precision == "bfloat16":
            planes = planes._replace(space=planes.space.astype(jnp.bfloat16))
        return (
            stack_queries(queries, self.tile.rows),
            stack(planes, self.tile.classes),
            stack(ids, self.tile.classes, fill=-1),
        )

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        summary = launches.summarize(formula, *self._stacks(formula, queries, planes, ids), self.interpret)
        return unstack(summary, len(queries.time))

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        stacks = self._stacks(formula, queries, planes, ids)
        found = launches.gradients(
            formula, *stacks, stack_cotangent(cotangent, self.tile.rows), self.interpret
        )
        return Gradients(unstack(found.rows, len(queries.time)), unstack(found.planes, len(ids)))
