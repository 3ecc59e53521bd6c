"""One shard's exact top k."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shared, Table, stack, stack_queries, unstack
from hypdist.kernels.tile import Formula, Queries, Ranking, Summary
from hypdist.sharding.layout import vary, varying_axes

GROUP = 32
"""How many neighbouring classes `candidates` keeps or drops together."""

_Found = tuple[Ranking, Summary | None]


def shard_top_k(
    backend: Backend,
    formula: Formula,
    table: Table,
    k: int,
    queries: Queries,
    shard: Rows,
    constants: Shared,
    first: Array,
    summarize: bool,
) -> tuple[Ranking, Summary | None]:
    """Each row's k best classes in a shard, and with `summarize` also its `Summary` of the whole shard.

    `first` is the id of the shard's first class. Ties go to the lower id. If there are fewer than k classes,
    the scores are padded with −∞.
    """
    batch = stack_queries(formula.rounded(queries), backend.block.rows)

    def visit(index: Array, found: _Found) -> _Found:
        planes, ids = table.planes(table.read(shard, index), constants), table.ids(index, first)

        def visit_rows(rows: tuple[Queries, _Found]) -> _Found:
            queries, (best, summary) = rows
            best, of_block = backend.rank(formula, queries, planes, ids, best, summarize)
            return best, None if summary is None else summary.merge(of_block)

        return lax.map(visit_rows, (batch, found))

    shape = (*batch.time.shape, k)
    nothing = jnp.full(shape, -jnp.inf, batch.time.dtype), jnp.full(shape, -1, jnp.int32)
    start = vary((nothing, Summary.empty(batch.time) if summarize else None), varying_axes(queries))
    return unstack(lax.fori_loop(0, table.count, visit, start), len(queries.time))


def best_of(k: int, *rankings: Ranking) -> Ranking:
    """The k best of all the entries; ties go to the earlier."""
    scores, ids = (jnp.concatenate(parts, axis=1) for parts in zip(*rankings, strict=True))
    scores, positions = lax.top_k(scores, k)
    return scores, jnp.take_along_axis(ids, positions, axis=1, mode="promise_in_bounds")


def candidates(logits: Array, ids: Array, k: int) -> Ranking:
    """Some of a (batch, classes) tile's entries, in class order, among which are each row's k best.

    Selecting costs far more than a maximum. The k best lie in the k groups with the best maxima, so
    only those groups are selected from.
    """
    batch, classes = logits.shape
    if classes <= 4 * k * GROUP:
        return logits, jnp.broadcast_to(ids, logits.shape)
    groups = jnp.pad(logits, [(0, 0), (0, -classes % GROUP)], constant_values=-jnp.inf).reshape(
        batch, -1, GROUP
    )
    chosen = jnp.sort(lax.top_k(groups.max(axis=2), k)[1], axis=1)
    scores = groups[jnp.arange(batch)[:, None], chosen]
    return scores.reshape(batch, -1), stack(ids, GROUP, -1)[chosen].reshape(batch, -1)
