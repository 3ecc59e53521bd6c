"""The best classes of a sharded head."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.kernels import tiles
from hypdist.kernels.blocks import Rows
from hypdist.kernels.job import Device
from hypdist.kernels.ranking import Ranking, best_of, shard_top_k
from hypdist.losses.plan import Constants, Plan, as_constants
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import Axes, pad_rows, spec_of


def top_k(
    head: Head,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None = None,
    *,
    batch_axes: Axes = None,
    precision: Precision = "highest",
    tile: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """`lax.top_k(head(x, c), k)`, exactly, without forming the logits.

    Each device streams its own classes, and sends on only its k best. Ties go to the lower class id on
    any mesh. The keywords are those of `cross_entropy`.

    Returns:
        Logits, which carry no gradient, and int32 class ids: (..., k) each, best first.
    """
    x, c = head.checked_input(x, c)
    if not 1 <= k <= head.num_classes:
        raise UsageError(f"k must be from 1 to the class count {head.num_classes}, not {k}")
    if tile is None:
        tile = tiles.for_ranking(Device.of(head.layout().mesh))
    plan = Plan.make(head, x, batch_axes=batch_axes, precision=precision, implementation="xla", tile=tile)
    return _top_k(head, x, as_constants(c, 1), plan, k)


@functools.partial(jax.jit, static_argnames=("plan", "k"))
def _top_k(head: Head, x: Array, constants: Constants, plan: Plan, k: int) -> Ranking:
    layout, shape = plan.layout, (*x.shape[:-1], k)

    def device_best(points: Points, shard: Rows, constants: Constants, first: Array) -> Ranking:
        queries = plan.formula.queries(points, jnp.zeros_like(points.time[:, 0], jnp.int32))
        rows = plan.backend.block.rows
        return shard_top_k(plan.formula, plan.table(head), rows, k, queries, shard, constants, first)

    def best(table: Rows, x: Array, constants: Constants) -> Ranking:
        if x.size == 0:
            return jnp.zeros(shape, constants.c.dtype), jnp.zeros(shape, jnp.int32)
        rows = x.reshape(-1, head.in_dim)
        points = head.points(pad_rows(rows, layout.batch_shards), constants.c)
        side_by_side = P(layout.batch_axes or None, layout.class_axes or None)
        scores, ids = best_of(
            k, plan.on_each_device(device_best, head, side_by_side)(points, table, constants)
        )
        return scores[: len(rows)].reshape(shape), ids[: len(rows)].reshape(shape)

    return layout.run(
        best, *lax.stop_gradient((head.table(), x, constants)), out_spec=(*spec_of(x)[:-1], None)
    )
