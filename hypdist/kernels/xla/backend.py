"""The XLA backend, which computes each block as a single tile."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.backend import Backend
from hypdist.kernels.ranking import best_of, candidates
from hypdist.kernels.tile import (
    NO_LOGIT,
    Formula,
    Gradients,
    Planes,
    Queries,
    Ranked,
    Ranking,
    Summary,
    ahead,
)
from hypdist.kernels.xla.accelerator import AcceleratorFormula
from hypdist.kernels.xla.cpu import CpuFormula


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    on_cpu: bool = True
    keeps_products: bool = False

    @property
    def name(self) -> str:
        return "xla"

    def spelled(self, formula: Formula) -> Formula:
        return formula.respelled(CpuFormula if self.on_cpu else AcceleratorFormula)

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        return formula.summarize(queries, planes, ids)

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        return formula.gradients(queries, planes, ids, cotangent)

    def rank(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, best: Ranking, summarize: bool
    ) -> tuple[Ranking, Summary]:
        k = best[0].shape[1]
        logits = jnp.where(formula.counted(queries, ids), formula.logits(queries, planes).logits, -jnp.inf)
        best = best_of(k, best, candidates(logits, ids, k))
        # The best score so far is at least this block's largest logit, so it can serve as the peak.
        peak = jnp.maximum(best[0][:, 0], NO_LOGIT)
        zeros = jnp.zeros_like(peak)
        mass = formula.exp(logits - peak[:, None]).sum(axis=1) if summarize else zeros
        return best, Summary(peak, mass, zeros)

    def pick(self, formula: Formula, queries: Queries, planes: Planes, positions: Array) -> Array:
        return jnp.take_along_axis(_stored_logits(formula, queries, planes), positions, axis=1, mode="clip")

    def count_ahead(
        self, formula: Formula, queries: Queries, planes: Planes, real: Array, ranked: Ranked
    ) -> Array:
        logits = _stored_logits(formula, queries, planes)
        everywhere = jnp.where(real, jnp.arange(len(real), dtype=jnp.int32), -1)
        counts = _count_ahead(logits, everywhere[None], ranked)
        if ranked.excluded is None:
            return counts
        # Counting the excluded classes again costs far less than comparing every class with each of them.
        positions = everywhere.at[ranked.excluded].get(
            mode="fill", fill_value=-1, wrap_negative_indices=False
        )
        excluded_logits = jnp.take_along_axis(logits, positions, axis=1, mode="clip")
        return counts - _count_ahead(excluded_logits, positions, ranked)


def _stored_logits(formula: Formula, queries: Queries, planes: Planes) -> Array:
    """A tile's logits. The barrier makes XLA compute them in the same way, whatever reads them."""
    return lax.optimization_barrier(formula.logits(queries, planes).logits)


def _count_ahead(logits: Array, positions: Array, ranked: Ranked) -> Array:
    """Counts among the classes at `positions`, which is −1 for none and broadcasts to their `logits`."""

    def count(column: tuple[Array, Array]) -> Array:
        label, label_logit = (vector[:, None] for vector in column)
        ones = jnp.where(positions >= 0, ahead(logits, positions, label_logit, label), 0)
        # A CPU sums floats faster than integers, and up to 2²⁴ they count exactly.
        dtype = jnp.float32 if ones.shape[1] <= 2**24 else jnp.int32
        return ones.sum(axis=1, dtype=dtype).astype(jnp.int32)

    return lax.map(count, (ranked.labels.T, ranked.logits.T)).T
