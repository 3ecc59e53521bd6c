"""The tile's mathematics, respelled so that XLA moves few bytes on a GPU or a TPU.

There a tile of products does not fit on the chip, and each pass over it costs its bytes. So each direction
reads it once: forwards in one reduction, and backwards in one fusion that also writes the gradient of X · W.
XLA's GPU compiler makes such fusions only if the sums run along the tile's last axis, and only from
intermediates that a single operation reads.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels import products
from hypdist.kernels.tile import NO_LOGIT, Formula, Gradients, Planes, Queries, Slopes, Summary


class AcceleratorFormula(Formula):
    def summarize(
        self, queries: Queries, planes: Planes, ids: Array, spatial: Array | None = None
    ) -> Summary:
        if self.binary:
            return super().summarize(queries, planes, ids, spatial)
        spatial = self.spatial(queries, planes) if spatial is None else spatial
        logits = jnp.where(self.counted(queries, ids), self.logits(queries, planes, spatial).logits, NO_LOGIT)
        # Each logit is the summary of one class, and merging those finds the peak and the mass together.
        nothing = jnp.asarray(NO_LOGIT, logits.dtype), jnp.zeros((), logits.dtype)
        peak, mass = lax.reduce((logits, jnp.ones_like(logits)), nothing, _merged, (1,))
        total = jnp.zeros_like(mass)
        if self.smoothing:
            # The barrier gives this sum its own copy of the logits, so that each copy has a single reader.
            queries, planes, ids = lax.optimization_barrier((queries, planes, ids))
            total = jnp.where(
                self.counted(queries, ids), self.logits(queries, planes, spatial).logits, 0
            ).sum(axis=1)
        return Summary(peak, jnp.where(peak == NO_LOGIT, 0, mass), total)

    def gradients(
        self, queries: Queries, planes: Planes, ids: Array, cotangent: Summary, spatial: Array | None = None
    ) -> Gradients:
        formula = self.respelled(_ClassesFirst)
        # The logits' product and the rows' gradient both read `w`, so that XLA builds only one such matrix.
        # The logits' product must skip the time columns of `w`, so the rows get zeros in those columns.
        dim = queries.space.shape[1]
        w = products.with_time(planes.space, planes.time, self.precision)
        if spatial is None:
            padded = jnp.pad(queries.space, [(0, 0), (0, w.shape[1] - dim)])
            spatial = self.product(w, padded, (1, 1), queries.time.dtype)
        else:
            spatial = spatial.T
        # Given `spatial`, `pull_back` needs neither matrix, so they stay out of the barrier below.
        vectors: tuple[Queries, Planes, Array, Summary]
        vectors = queries._replace(space=None), planes._replace(space=None), ids, cotangent  # type: ignore[arg-type]
        d_a, _ = formula.pull_back(*vectors, spatial)
        # Each sum gets its own copy of the elementwise work, which the barrier keeps apart until XLA has
        # fused them all. Shared, it would be written out and read again.
        sums = {}
        for name in ("time", "scale", "offset"):
            vectors = lax.optimization_barrier(vectors)
            _, plane_gradients = formula.pull_back(*vectors, spatial)
            sums[name] = getattr(plane_gradients(), name)
        d_rows = self.product(d_a, w, (0, 0), d_a.dtype)
        d_space = self.product(d_a, queries.space, (1, 0), d_a.dtype)
        return Gradients(Slopes(*products.time_and_space(d_rows, dim)), Planes(space=d_space, **sums))


class _ClassesFirst(Formula):
    """A `Formula` whose tiles are (classes, batch), so that sums over the rows run along the last axis."""

    @property
    def row_axis(self) -> int:
        return 1

    def of_rows(self, vector: Array) -> Array:
        return vector[None, :]

    def of_classes(self, vector: Array) -> Array:
        return vector[:, None]


def _merged(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    """Merges two (peak, mass) pairs as `Summary.merge` does, but with one exponential."""
    (peak, mass), (other_peak, other_mass) = left, right
    decay = jnp.exp(-jnp.abs(peak - other_peak))
    merged = jnp.where(peak < other_peak, mass * decay + other_mass, other_mass * decay + mass)
    return jnp.maximum(peak, other_peak), merged
