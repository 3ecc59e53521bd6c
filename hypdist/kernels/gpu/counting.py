"""The pass of `label_ranks`. Positions and counts are float32, which holds those of any block exactly."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from hypdist.kernels.gpu.interface import Pass, Sums, Tile, Visited
from hypdist.kernels.gpu.passes import logits_of
from hypdist.kernels.gpu.tensor_cores import TensorCores
from hypdist.kernels.tile import Formula, ahead


@dataclasses.dataclass(frozen=True)
class Count(Pass):
    """For each of a row's labels, counts the classes ahead of it, or with `picks` finds its logit.

    Label i has the vectors "position_i" and, for counting, "logit_i". Its result is the sum named i.
    """

    formula: Formula
    labels: int
    picks: bool

    holds_rows = True

    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        return {str(label): cores.full(0) for label in range(self.labels)}

    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited:
        logits, _, _ = logits_of(self.formula, tile)
        positions = tile.classes["position"]

        def summands(label: str) -> Array:
            position = tile.rows[f"position_{label}"]
            if self.picks:
                found = jnp.where(positions == position, logits, 0.0)
            else:
                found = ahead(logits, positions, tile.rows[f"logit_{label}"], position)
            return tile.masked(found, 0.0)

        return Visited({label: total + summands(label).sum(axis=1) for label, total in sums.items()})
