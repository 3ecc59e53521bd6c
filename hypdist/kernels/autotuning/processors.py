"""Times XLA's tiles on a CPU, where the best one depends on the size of the caches.

It has a second or two, most of which goes into compiling. So it times only the backward pass's loop, which
has three of the loss's four products.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist.kernels.autotuning.choices import Choice
from hypdist.kernels.autotuning.clock import seconds
from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Planes, Queries, Summary
from hypdist.kernels.workload import Workload
from hypdist.kernels.xla.backend import Xla

WORK = 2**27
"""The work in one timed call, counted as logits × (dim + 64). It takes a few hundredths of a second."""

ROUNDS = 4


def best_tile(workload: Workload, tiles: Sequence[Shape]) -> Choice:
    """Times each tile and picks the fastest per logit. Call it outside any trace or mesh."""
    with jax.enable_x64(workload.dtype == jnp.float64):
        calls, logits = zip(*(_timed_call(workload, tile) for tile in tiles), strict=True)
        rounds = [[seconds(call) for call in calls] for _ in range(1 + ROUNDS)]
    # The first round compiles. Whatever else the machine does can only add to a time, so the least counts.
    costs = np.min(rounds[1:], axis=0) / logits
    gain = costs.min() / costs.max()
    reason = f"of {len(tiles)} tiles that is the fastest here, with {gain:.2f} of the slowest's time"
    return Choice("xla", tiles[costs.argmin()], reason, float(costs.min()))


def _timed_call(workload: Workload, tile: Shape) -> tuple[Callable[[], object], int]:
    """A call that runs the backward loop with this tile, and how many logits each device computes in it.

    All the devices run it at once, as they share cores and caches.
    """
    formula, rng = Xla(tile).spelled(workload.formula), np.random.default_rng(0)
    count = max(2, WORK // (workload.dim + 64) // (tile.rows * tile.classes))

    def small(*shape: int) -> np.ndarray:
        return (rng.random((*shape, workload.dim), np.float32) / workload.dim).astype(workload.dtype)

    ones, class_ones = np.ones(tile.rows, workload.dtype), np.ones((count, tile.classes), workload.dtype)
    queries = Queries(2 * ones, small(tile.rows), 1.5 * ones, np.zeros(tile.rows, np.int32))  # type: ignore[arg-type]
    planes = Planes(class_ones, small(count, tile.classes), -class_ones, class_ones)  # type: ignore[arg-type]
    ids = np.arange(count * tile.classes, dtype=np.int32).reshape(count, -1)

    def backward(queries: Queries, blocks: tuple[Planes, Array]) -> object:
        cotangent = Summary(queries.time, queries.time, queries.time)

        def visit(block: tuple[Planes, Array]) -> object:
            found = formula.gradients(formula.rounded(queries), *block, cotangent)
            # Keep only each gradient's first row, so that storing results is not timed. The barrier makes
            # XLA compute the other rows all the same.
            return jax.tree.map(lambda leaf: leaf[0], lax.optimization_barrier(found))

        return lax.map(visit, blocks)

    mesh = Mesh(jax.local_devices(backend="cpu")[: workload.devices], "devices")
    program = jax.jit(jax.shard_map(backward, mesh=mesh, in_specs=P(), out_specs=P()))
    arrays = jax.device_put((queries, (planes, ids)), NamedSharding(mesh, P()))
    return functools.partial(program, *arrays), count * tile.rows * tile.classes
