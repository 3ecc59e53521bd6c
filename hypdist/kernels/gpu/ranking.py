"""The pass of `top_k`: each held row keeps its best classes in registers, beside its log-sum-exp.

The log-sum-exp needs each row's largest logit in a tile anyway. The pass searches for that logit's class only
if, for some row, it beats the worst score kept so far. After the first tiles that is rare.
"""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels.gpu.interface import Pass, Sums, Tile, Visited
from hypdist.kernels.gpu.links import LOG2E
from hypdist.kernels.gpu.passes import logits_of
from hypdist.kernels.gpu.tensor_cores import TensorCores
from hypdist.kernels.tile import NO_LOGIT, Formula

_NO_ID = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Rank(Pass):
    """Keeps the `kept` best logits that are above each row's `bar`, in no order.

    The vector "bar" is the row's k-th best score in the earlier blocks. A row has `kept` places, each for a
    score and an id. An empty place has the bar as its score, and a negative id of its own, so that an id
    always names exactly one place.
    """

    formula: Formula
    kept: int
    """A multiple of 8."""
    summarize: bool

    holds_rows = True

    def start(self, cores: TensorCores, held: dict[str, Array]) -> Sums:
        places = lax.broadcasted_iota(jnp.int32, (cores.tiling.held, self.kept), 1)
        return {
            "peak": cores.full(NO_LOGIT),
            "mass": cores.full(0),
            "worst": held["bar"],
            "scores": cores.spread(held["bar"], 0, self.kept),
            "ids": -1 - plgpu.layout_cast(places, cores.layout),
        }

    def visit(self, cores: TensorCores, tile: Tile, sums: Sums) -> Visited:
        logits, _, _ = logits_of(self.formula, tile)
        top = logits.max(axis=1)
        peak, mass = jnp.maximum(sums["peak"], top), sums["mass"]
        if self.summarize:
            mass *= jnp.exp2((sums["peak"] - peak) * LOG2E)
            mass += jnp.exp2((logits - cores.spread(peak, 0)) * LOG2E).sum(axis=1)

        def any_improves(state: tuple[Array, ...]) -> Array:
            _, top, worst, _, _ = state
            return jnp.where(top > worst, jnp.float32(1), jnp.float32(0)).max() > 0

        def move_best(state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Moves each row's best remaining logit into the place of its worst kept one, if it is better.

            Among equal scores, the lowest id comes in and the highest goes out.
            """
            logits, top, worst, scores, ids = state
            class_ids = tile.class_ids()
            coming = jnp.where(logits == cores.spread(top, 0), class_ids, jnp.int32(_NO_ID)).min(axis=1)
            logits = jnp.where(class_ids == cores.spread(coming, 0), -jnp.inf, logits)

            def across(vector: Array) -> Array:
                return cores.spread(vector, 0, self.kept)

            going = jnp.where(scores == across(worst), ids, jnp.int32(-_NO_ID)).max(axis=1)
            replaced = (ids == across(going)) & (across(top) > scores)
            scores, ids = jnp.where(replaced, across(top), scores), jnp.where(replaced, across(coming), ids)
            return logits, logits.max(axis=1), scores.min(axis=1), scores, ids

        state: tuple[Array, ...] = logits, top, sums["worst"], sums["scores"], sums["ids"]
        _, _, worst, scores, ids = lax.while_loop(any_improves, move_best, state)
        return Visited({"peak": peak, "mass": mass, "worst": worst, "scores": scores, "ids": ids})
