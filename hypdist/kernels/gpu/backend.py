"""The loss in two launches, `top_k` in one, and `label_ranks` in one after a small one for its labels.

The loss has two designs, and `Tiling.narrow` says which one runs.

*Narrow*, for most dims up to 128: each launch makes two matrix products, and no tile leaves the chip. The
forward launch holds rows, and sums their gradient beside the log-sum-exp. The backward launch holds classes,
and sums their gradient.

*Wide*, for larger dims: such a gradient does not fit in registers, and writing a tile out costs little beside
computing it. So each launch makes one large matrix product. The backward one writes out the gradient of
X · W, which XLA then multiplies by X and by W.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels import products
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Shape
from hypdist.kernels.gpu.counting import Count
from hypdist.kernels.gpu.interface import Pass
from hypdist.kernels.gpu.launch import launch
from hypdist.kernels.gpu.links import spelling
from hypdist.kernels.gpu.operands import Side
from hypdist.kernels.gpu.passes import Backward, Forward
from hypdist.kernels.gpu.program import Results
from hypdist.kernels.gpu.ranking import Rank
from hypdist.kernels.gpu.tilings import Tiling
from hypdist.kernels.tile import (
    Formula,
    Gradients,
    Linearized,
    Planes,
    Queries,
    Ranked,
    Ranking,
    Slopes,
    Summary,
)
from hypdist.sharding.layout import pad_rows, round_up


@dataclasses.dataclass(frozen=True)
class Gpu(Backend):
    tiling: Tiling
    interpret: bool = False

    @property
    def name(self) -> str:
        return "pallas-hopper" if self.tiling.instruction == "wgmma" else "pallas-gpu"

    @property
    def tile(self) -> Shape:
        return self.tiling.tile

    @property
    def tracks_varying_axes(self) -> bool:
        return not self.interpret

    @property
    def linearizes(self) -> bool:
        return self.tiling.narrow

    def _launch(
        self, work: Pass, formula: Formula, rows: Side, planes: Planes, ids: Array, **further: Array
    ) -> Results:
        classes = Side.of_classes(planes, ids, spelling(formula.link).unit, **further)
        return launch(work, self.tiling, rows, classes, interpret=self.interpret)

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        found = self._launch(Forward(formula, linearize=False), formula, Side.of_rows(queries), planes, ids)
        return _summaries(found).merged()

    def linearize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Linearized:
        if not self.linearizes:
            return super().linearize(formula, queries, planes, ids)
        work = Forward(formula, linearize=True)
        _, unit, slope_unit = spelling(formula.link)
        found = self._launch(work, formula, Side.of_rows(queries), planes, ids)
        # The kernel multiplied link′ / slope_unit by scale · unit (see `links.Spelling`). Undo both factors.
        slopes = {
            name: Slopes(found.sums[f"d_{name}"], space).times(jnp.float32(slope_unit / unit))
            for name, space in zip(work.summed, found.gradients, strict=True)
        }
        return Linearized(_summaries(found), slopes.get("mass"), slopes.get("total")).merged()

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        row_vectors = {} if formula.binary else {"peak": cotangent.peak, "d_mass": cotangent.mass}
        if formula.binary or formula.smoothing:
            row_vectors["d_total"] = cotangent.total
        work = Backward(formula, scaled=not self.tiling.narrow)
        _, unit, slope_unit = spelling(formula.link)
        found = self._launch(work, formula, Side.of_rows(queries, **row_vectors), planes, ids)
        sums = {name: shares.sum(axis=0) for name, shares in found.sums.items()}
        # The kernel worked with link / unit, link′ / slope_unit and scale · unit (see `links.Spelling`).
        # The factors below undo that.
        scale = planes.scale * slope_unit
        if self.tiling.narrow:  # The rows' gradient came from `linearize`.
            d_rows, d_space = None, found.gradients[0].sum(axis=0) * scale[:, None]
        else:
            d_rows, d_space = _multiply_out(formula, found.written, queries, planes, slope_unit / unit)
        return Gradients(d_rows, Planes(sums["time"] * scale, d_space, sums["scale"] * unit, sums["offset"]))

    def rank(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, best: Ranking, summarize: bool
    ) -> tuple[Ranking, Summary]:
        batch, k = best[0].shape
        # A class must beat the k-th of the earlier blocks, which have lower ids and so win a tie.
        rows = Side.of_rows(queries, bar=best[0][:, -1])
        found = self._launch(Rank(formula, round_up(k, 8), summarize), formula, rows, planes, ids)
        summary = _summaries(found).merged()
        scores, classes = (
            jnp.moveaxis(found.sums[name], 0, 1).reshape(batch, -1) for name in ("scores", "ids")
        )
        scores, classes = jnp.where(classes < 0, -jnp.inf, scores), jnp.maximum(classes, -1)
        # Sorts the earlier best and every share's candidates by falling score, and ties by rising id.
        keys = -jnp.hstack([best[0], scores]), jnp.hstack([best[1], classes])
        negated, classes = lax.sort(keys, num_keys=2)
        # A NaN logit loses every comparison in the kernel, so only the peak shows it. Pass it on.
        scores = jnp.where(jnp.isnan(summary.peak + best[0][:, 0])[:, None], jnp.nan, -negated[:, :k])
        return (scores, classes[:, :k]), summary

    def pick(self, formula: Formula, queries: Queries, planes: Planes, positions: Array) -> Array:
        # A kernel's logits do not depend on the size of its block, so the unused classes can go.
        planes = jax.tree.map(lambda leaf: leaf[: positions.size], planes)
        work = Count(formula, positions.shape[1], picks=True)
        real = jnp.ones(len(planes.time), bool)
        return self._count(work, queries, planes, real, None, position=positions)

    def count_ahead(
        self, formula: Formula, queries: Queries, planes: Planes, real: Array, ranked: Ranked
    ) -> Array:
        work = Count(formula, ranked.labels.shape[1], picks=False)
        labels = {"position": ranked.labels, "logit": ranked.logits}
        return self._count(work, queries, planes, real, ranked.excluded, **labels).astype(jnp.int32)

    def _count(
        self,
        work: Count,
        queries: Queries,
        planes: Planes,
        real: Array,
        excluded: Array | None,
        **labels: Array,
    ) -> Array:
        """Launches a `Count`. Each of `labels` has a column for each label, and so has the result."""
        vectors = {
            f"{name}_{label}": columns[:, label].astype(jnp.float32)
            for name, columns in labels.items()
            for label in range(work.labels)
        }
        left_out = jnp.full_like(queries.labels, -1)[:, None] if excluded is None else excluded
        rows = Side.of_rows(queries, **vectors)._replace(ids=left_out)
        positions = jnp.arange(len(real), dtype=jnp.int32)
        ids = jnp.where(real, positions, -1)
        found = self._launch(work, work.formula, rows, planes, ids, position=positions.astype(jnp.float32))
        return jnp.stack([found.sums[str(label)].sum(axis=0) for label in range(work.labels)], axis=1)


def _summaries(found: Results) -> Summary:
    """The launch's summaries, stacked along a first axis: one for each share of the classes."""
    zeros = jnp.zeros_like(found.sums["peak"])
    return Summary(found.sums["peak"], found.sums.get("mass", zeros), found.sums.get("total", zeros))


def _multiply_out(
    formula: Formula, written: list[Array], queries: Queries, planes: Planes, factor: float
) -> tuple[Slopes, Array]:
    """The gradients of the rows and of the classes' `space`, after a wide backward launch.

    `written` is the gradient of X · W, as bfloat16 terms of shape (classes, rows).
    """
    (classes, rows), terms = written[0].shape, len(written)
    batch, dim = queries.space.shape
    x = products.split(pad_rows(queries.space, rows), terms)
    w = products.split(
        pad_rows(products.with_time(planes.space, planes.time, formula.precision), classes), terms
    )
    d_space = products.product_of_terms(written, x, (1, 0), jnp.float32)[: len(planes.time)] * factor
    d_rows = products.product_of_terms(written, w, (0, 0), jnp.float32)[:batch] * factor
    return Slopes(*products.time_and_space(d_rows, dim)), d_space
