"""Counts the classes of one shard that rank ahead of each label.

Equal classes must tie, and a logit that is computed in another way may differ in its last bit. So the labels'
logits come from tiles too: their parameters are gathered into blocks, which are scored like any other.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shared, Table, stack, stack_queries, unstack
from hypdist.kernels.tile import Formula, Planes, Queries, Ranked


class Shard(NamedTuple):
    """One device's classes."""

    parameters: Rows
    constants: Shared
    first: Array
    """The id of its first class."""


@dataclasses.dataclass(frozen=True)
class Counter:
    """The two loops of `label_ranks` over one shard. Sum the result of each over the shards."""

    backend: Backend
    formula: Formula
    table: Table

    def _planes(self, rows: Rows, shard: Shard) -> Planes:
        # Between barriers, XLA compiles the same code for gathered rows as for a slice of the table.
        return lax.optimization_barrier(self.table.planes(lax.optimization_barrier(rows), shard.constants))

    def label_logits(self, queries: Queries, labels: Array, shard: Shard) -> Array:
        """The logits of `labels`, (rows, width), or 0 for those on other shards."""
        size, tile_rows = self.table.size, self.backend.block.rows

        def visit_rows(tile: tuple[Queries, Array]) -> Array:
            rows, local = tile
            order = jnp.arange(local.size, dtype=jnp.int32).reshape(local.shape)
            blocks = stack(local.reshape(-1), size)

            def visit(index: Array, logits: Array) -> Array:
                planes = self._planes(self.table.take(shard.parameters, blocks[index]), shard)
                picked = self.backend.pick(self.formula, rows, planes, order % size)
                return jnp.where(order // size == index, picked, logits)

            return lax.fori_loop(0, len(blocks), visit, jnp.zeros_like(local, rows.time.dtype))

        local = labels - shard.first
        tiles = stack_queries(self.formula.rounded(queries), tile_rows), stack(local, tile_rows)
        logits = unstack(lax.map(visit_rows, tiles), len(labels))
        return jnp.where((local >= 0) & (local < self.table.local_classes), logits, 0)

    def count_ahead(self, queries: Queries, ranked: Ranked, shard: Shard) -> Array:
        """How many of the shard's classes rank ahead of each label: (rows, width)."""
        table, tile_rows = self.table, self.backend.block.rows
        batch = stack_queries(self.formula.rounded(queries), tile_rows)
        stacked = stack(ranked, tile_rows)

        def visit(index: Array, counts: Array) -> Array:
            planes = self._planes(table.read(shard.parameters, index), shard)
            first = shard.first + table.start(index)
            real = table.ids(index, shard.first) >= 0

            def visit_rows(tile: tuple[Queries, Ranked]) -> Array:
                rows, of_rows = tile
                return self.backend.count_ahead(self.formula, rows, planes, real, of_rows.counted_from(first))

            return counts + lax.map(visit_rows, (batch, stacked))

        counts = lax.fori_loop(0, table.count, visit, jnp.zeros_like(stacked.labels))
        return unstack(counts, len(queries.time))
