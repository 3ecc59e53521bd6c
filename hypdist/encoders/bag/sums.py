"""Weighted sums of a sharded embedding's rows, and the update of just those rows.

An entry is one feature of one example. Each device works on the entries whose table rows it holds, so only
batch × dim numbers cross the mesh. Its loops run for as long as it has entries, so padding costs next to
nothing, and a row that many entries share is updated once.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.encoders.bag.entries import compacted, distinct
from hypdist.kernels.workload import Device
from hypdist.optim.in_place import InPlace, RowUpdate, Tables
from hypdist.sharding.layout import Layout, pad_rows, round_up, vary
from hypdist.sharding.table import Embedding

CHUNK, ROUND = 2**14, 2**20
"""Sizes on a CPU, in numbers: a chunk is gathered or updated at once, and a round's gradient is held at once.

A chunk's rows, their moments and the temporaries of their update stay in a core's cache.
"""


class Entries(NamedTuple):
    """A batch's features, one entry for each feature of each example. Each array has shape (entries,)."""

    ids: Array
    """Of the embedding's rows, or −1 for padding."""
    weights: Array
    owners: Array
    """The row of the batch that each entry belongs to."""


def sums(embedding: Embedding, entries: Entries, count: int) -> Array:
    """Σ weight · embedding[id] for each of `count` owners. It cannot be differentiated: see `update`."""
    layout = embedding.layout()

    def on_device(table: Array, entries: Entries) -> Array:
        ids, weights, owners = _own(layout, entries, len(table))
        zeros = vary(jnp.zeros((count, table.shape[1]), table.dtype), layout.class_axes)
        chunk = _rows_in(layout, CHUNK, table, len(ids))
        return lax.psum(_scatter(zeros, owners, table, ids, weights, ids >= 0, chunk), layout.class_axes)

    return layout.shard_map(on_device, (layout.class_spec(0), P()), P())(embedding.embedding[...], entries)


def update(embedding: Embedding, in_place: InPlace, entries: Entries, d_sums: Array) -> Array:
    """Applies the optimizer's step to the table rows that the entries use, given the gradient of `sums`.

    The distinct rows are taken in rounds. A round adds up its rows' gradient, and then updates those rows a
    chunk at a time. Returns the squared length of the table's gradient.
    """
    layout = embedding.layout()

    def on_device(tables: Tables, step: RowUpdate, entries: Entries, d_sums: Array) -> tuple[Tables, Array]:
        table = tables[0]["embedding"]
        ids, weights, owners = _own(layout, entries, len(table))
        # `rows` lists the `count` distinct table rows, and `slots` is each entry's position in that list.
        slots, rows, count = distinct(ids, len(table))
        most = min(len(ids), len(table))
        chunk = _rows_in(layout, CHUNK, table, most)
        size = round_up(_rows_in(layout, ROUND, table, most), chunk)
        rows = pad_rows(rows, size, len(table))

        def one_round(index: Array, carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
            first = index * size
            zeros = vary(jnp.zeros((size, table.shape[1]), table.dtype), layout.class_axes)
            among = (first <= slots) & (slots < first + size)
            gathered = _rows_in(layout, CHUNK, table, len(ids))
            gradient = _scatter(zeros, slots - first, d_sums, owners, weights, among, gathered)

            def one_chunk(index: Array, carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
                at = lax.dynamic_slice_in_dim(rows, first + index * chunk, chunk)
                part = lax.dynamic_slice_in_dim(gradient, index * chunk, chunk)
                new = step(
                    jax.tree.map(lambda whole: whole.at[at].get(mode="clip"), carry[0]), {"embedding": part}
                )
                tables = jax.tree.map(lambda whole, rows: whole.at[at].set(rows, mode="drop"), carry[0], new)
                return tables, carry[1] + jnp.sum(part * part)

            return lax.fori_loop(0, -(-jnp.minimum(count - first, size) // chunk), one_chunk, carry)

        carry = tables, vary(jnp.zeros((), table.dtype), layout.class_axes)
        tables, square = lax.fori_loop(0, -(-count // size), one_round, carry)
        return tables, lax.psum(square, layout.class_axes)

    spec = layout.class_spec(0)
    tables, square = layout.shard_map(on_device, (spec, P(), P(), P()), (spec, P()))(
        in_place.tables, in_place.update, entries, d_sums
    )
    in_place.commit(tables)
    return square


def _rows_in(layout: Layout, numbers: int, table: Array, most: int) -> int:
    """How many table rows to take at a time: on a CPU, those that hold `numbers` numbers, up to `most`.

    An accelerator takes `most` at once, as it would wait for its host at each turn of these loops.
    """
    return min(most, max(1, numbers // table.shape[1])) if Device.of(layout.mesh).platform == "cpu" else most


def _own(layout: Layout, entries: Entries, size: int) -> Entries:
    """The entries with each id made a position in this device's shard of `size` rows, or −1 if not in it."""
    local = entries.ids - layout.first_class(size)
    return entries._replace(ids=jnp.where((local >= 0) & (local < size), local, -1))


def _scatter(
    total: Array, targets: Array, table: Array, sources: Array, weights: Array, chosen: Array, chunk: int
) -> Array:
    """total[targets] += weights · table[sources] for the chosen entries, a `chunk` of them at a time."""
    size = len(chosen)
    # Dropout leaves weights of 0, which add nothing.
    order, _, count = compacted(jnp.arange(size, dtype=jnp.int32), chosen & (weights != 0), size)
    order = pad_rows(order, chunk, size)

    def visit(index: Array, total: Array) -> Array:
        at = lax.dynamic_slice_in_dim(order, index * chunk, chunk)
        target, source, weight = (column.at[at].get(mode="clip") for column in (targets, sources, weights))
        rows = weight[:, None] * table.at[source].get(mode="clip")
        return total.at[jnp.where(at < size, target, len(total))].add(rows, mode="drop")

    return lax.fori_loop(0, -(-count // chunk), visit, total)
