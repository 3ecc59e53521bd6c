"""Index arithmetic on the entries of a packed batch, in linear time and with static shapes."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.sharding.layout import vary, varying_axes


def owners_of(lengths: Array, entries: int) -> Array:
    """The batch's row that each entry belongs to, given the rows' lengths. Padding goes with the last row.

    Every device works out the whole result. Split over devices, a cumulative sum can take quadratic time.
    """
    ends = jnp.cumsum(_replicated(lengths))
    rows_ended = jnp.zeros(entries, jnp.int32).at[ends[:-1]].add(1, mode="drop")
    return _replicated(cumulative_sum(_replicated(rows_ended)))


def distinct(ids: Array, size: int) -> tuple[Array, Array, Array]:
    """Finds the distinct ids, in order of first appearance, which unlike a sort takes linear time.

    Ids are below `size`, and negative ones are padding. Returns each entry's position among the distinct
    ids, or −1 for padding; the distinct ids, padded with `size`; and their count.
    """
    index, at = jnp.arange(len(ids), dtype=jnp.int32), jnp.where(ids < 0, size, ids)
    # For each entry, the index of the first entry with the same id.
    leaders = jnp.full(size + 1, len(ids), jnp.int32).at[at].min(index)[at]
    rows, numbers, count = compacted(at, (leaders == index) & (ids >= 0), size)
    return jnp.where(ids < 0, -1, numbers[leaders]), rows, count


def compacted(values: Array, chosen: Array, fill: int) -> tuple[Array, Array, Array]:
    """Moves the chosen values to the front.

    Returns those values, padded with `fill`; the new position of each chosen value; and their count.
    """
    places = cumulative_sum(chosen.astype(jnp.int32)) - 1
    front = jnp.full_like(values, fill).at[jnp.where(chosen, places, len(values))].set(values, mode="drop")
    return front, places, places[-1] + 1


def cumulative_sum(values: Array) -> Array:
    """`jnp.cumsum` of a vector. On a CPU a plain loop is several times faster, to compile and to run."""

    def in_a_loop(values: Array) -> Array:
        zero = vary(jnp.zeros((), values.dtype), varying_axes(values))
        return lax.scan(lambda total, value: (total + value, total + value), zero, values)[1]

    return lax.platform_dependent(values, cpu=in_a_loop, default=lax.cumsum)


def _replicated(x: Array) -> Array:
    return x if jax.sharding.get_abstract_mesh().empty else lax.with_sharding_constraint(x, P())
