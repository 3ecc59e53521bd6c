"""The best classes of a sharded head."""

from __future__ import annotations

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.ranking import best_of, shard_top_k
from hypdist.kernels.selection import Implementation
from hypdist.kernels.tile import Ranking
from hypdist.losses.labels import IGNORED, checked_exclusions
from hypdist.losses.plan import Constants, Options, Plan, as_constants
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import Axes, pad_rows, spec_of


def top_k(
    head: HeadLike,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    batch_axes: Axes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """`lax.top_k(head(x, c), k)`, exactly, without forming the logits.

    Each device streams its own classes, and sends on only its k best. Ties go to the lower class id on
    any mesh. The keywords are those of `cross_entropy`. If `exclude` leaves a row fewer than k classes, its
    ranking is padded with the logit −∞ and the id −1. NVIDIA cards have a fused kernel for k up to 64.

    Returns:
        Logits, which carry no gradient, and int32 class ids: (..., k) each, best first.
    """
    options = Options(batch_axes=batch_axes, precision=precision, implementation=implementation, tile=tile)
    return ranked(as_head(head), x, k, c, exclude, **options)


def ranked(
    head: Head,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None,
    exclude: ArrayLike | None,
    logit_scale: float = 1.0,
    normalize: bool = False,
    **options: Unpack[Options],
) -> Ranking:
    """`top_k` of the scaled logits. If it is to `normalize`, the same pass makes them log-probabilities."""
    x, c = head.checked_input(x, c)
    if not 1 <= k <= head.num_classes:
        raise UsageError(f"k must be from 1 to the class count {head.num_classes}, not {k}")
    excluded = checked_exclusions(exclude, x.shape[:-1], head.num_classes)
    plan = Plan.make(head, x, k=k, **options)
    return _top_k(head, x, excluded, as_constants(c, logit_scale), plan, k, normalize)


@functools.partial(jax.jit, static_argnames=("plan", "k", "normalize"))
def _top_k(
    head: Head, x: Array, excluded: Array | None, constants: Constants, plan: Plan, k: int, normalize: bool
) -> Ranking:
    layout, shape = plan.layout, (*x.shape[:-1], k)

    def device_best(
        batch: tuple[Points, Array | None], shard: Rows, constants: Constants, first: Array
    ) -> tuple[Ranking, Array | None]:
        points, excluded = batch
        queries = plan.formula.queries(points, jnp.full_like(points.time[:, 0], IGNORED, jnp.int32), excluded)
        best, summary = shard_top_k(
            plan.backend, plan.formula, plan.table(head), k, queries, shard, constants, first, normalize
        )
        return best, None if summary is None else jnp.stack([summary.peak, summary.mass], axis=1)[:, None]

    def best(table: Rows, x: Array, excluded: Array | None, constants: Constants) -> Ranking:
        if x.size == 0:
            return jnp.zeros(shape, constants.c.dtype), jnp.zeros(shape, jnp.int32)
        rows = x.reshape(-1, head.in_dim)
        points = head.points(pad_rows(rows, layout.batch_shards), constants.c)
        if excluded is not None:
            excluded = pad_rows(excluded.reshape(len(rows), -1), layout.batch_shards)
        side_by_side = P(layout.batch_axes or None, layout.class_axes or None)
        found, sums = plan.on_each_device(device_best, head, side_by_side)(
            (points, excluded), table, constants
        )
        scores, ids = best_of(k, found)
        ids = ids if excluded is None else jnp.where(scores == -jnp.inf, IGNORED, ids)
        if sums is not None:
            peak = sums[..., 0].max(axis=1, keepdims=True)
            mass = jnp.sum(sums[..., 1] * jnp.exp(sums[..., 0] - peak), axis=1, keepdims=True)
            scores = (scores - peak) - jnp.log(jnp.maximum(mass, 1))
        return scores[: len(rows)].reshape(shape), ids[: len(rows)].reshape(shape)

    arrays = lax.stop_gradient((head.table(), x, excluded, constants))
    return layout.run(best, *arrays, out_spec=(*spec_of(x)[:-1], None))
