"""The XLA backend, which computes each block as a single tile."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from hypdist.kernels.backend import Backend
from hypdist.kernels.ranking import best_of, candidates
from hypdist.kernels.tile import NO_LOGIT, Formula, Gradients, Planes, Queries, Ranking, Summary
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
        spelling = CpuFormula if self.on_cpu else AcceleratorFormula
        return spelling(formula.link, formula.precision, formula.smoothing, formula.binary)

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
        logits = jnp.where(formula.counted(queries, ids), formula.logits(queries, planes)[0], -jnp.inf)
        best = best_of(k, best, candidates(logits, ids, k))
        # The best score so far is at least this block's largest logit, so it can serve as the peak.
        peak = jnp.maximum(best[0][:, 0], NO_LOGIT)
        zeros = jnp.zeros_like(peak)
        mass = formula.exp(logits - peak[:, None]).sum(axis=1) if summarize else zeros
        return best, Summary(peak, mass, zeros)
