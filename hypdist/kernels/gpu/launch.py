"""One launch: every program folds a `Pass` over its share of the tiles.

All sums run along the streamed side, so they need no atomics, and results repeat bit for bit.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hypdist.kernels.gpu import interpreter
from hypdist.kernels.gpu.interface import Pass
from hypdist.kernels.gpu.operands import Side, tiles_to_mask
from hypdist.kernels.gpu.program import Operands, Program, Results, Scratch
from hypdist.kernels.gpu.rings import WARPGROUP, ring_for
from hypdist.kernels.gpu.tensor_cores import swizzled, tensor_cores
from hypdist.kernels.gpu.tilings import STRIP, Tiling
from hypdist.sharding.layout import vary, varying_axes

PROGRAMS = 512
"""How many programs a launch aims for: a few for each multiprocessor."""


def launch(work: Pass, tiling: Tiling, rows: Side, classes: Side, *, interpret: bool) -> Results:
    """Runs `work` over all rows × classes.

    The grid has a program for each share of the streamed side and each block of the held side. Here a block
    is the rows that one program holds, not a `Backend.block`.
    """
    held, streamed = (rows, classes) if work.holds_rows else (classes, rows)
    count, dim = held.space.shape
    blocks, tiles = pl.cdiv(count, tiling.tile.rows), pl.cdiv(len(streamed.space), tiling.streamed)
    shares = _shares(blocks, tiles)
    held, streamed = held.padded(tiling.tile.rows), streamed.padded(shares * tiling.streamed)
    if work.holds_rows:
        masked = tiles_to_mask(held, streamed, tiling.held, STRIP)
    else:
        masked = tiles_to_mask(streamed, held, STRIP, tiling.held).T
    operands = Operands(
        held.terms(tiling),
        streamed.terms(tiling),
        held.vectors,
        streamed.vectors_by_tile(tiling.streamed),
        list(held.ids.T),
        list(streamed.ids.T),
        masked,
    )
    program = Program(work, tensor_cores(tiling, interpret), tuple(streamed.vectors), pl.cdiv(tiles, shares))
    found = vary(_call(program, operands, blocks, shares), varying_axes((rows, classes)))
    return Results(
        {name: values[:, :count] for name, values in found.sums.items()},
        [values[:, :count, :dim] for values in found.gradients],
        found.written,
    )


def _shares(blocks: int, tiles: int) -> int:
    """How many shares to cut the streamed side into, so that even a few held blocks fill the card."""
    wanted = max(1, min(tiles // 4, pl.cdiv(PROGRAMS, blocks)))
    return pl.cdiv(tiles, pl.cdiv(tiles, wanted))  # Without a share that is all padding.


def _call(program: Program, operands: Operands, blocks: int, shares: int) -> Results:
    tiling = program.cores.tiling
    results, scratch = _results(program, operands, shares), _scratch(program, operands)
    structure = jax.tree.structure((operands, results, scratch))
    threads = {"num_threads": tiling.warpgroups + 1, "thread_name": WARPGROUP}
    found = plgpu.kernel(
        lambda *refs: program(*jax.tree.unflatten(structure, refs)),
        out_type=jax.tree.leaves(results),
        scratch_types=jax.tree.leaves(scratch),
        grid=(shares, blocks),  # Programs that start together stream the same tiles, from the L2 cache.
        grid_names=("share", "block"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpreter.parameters() if program.cores.interpret else None,
        **(threads if tiling.warpgroups > 1 else {}),
    )(*jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _results(program: Program, operands: Operands, shares: int) -> Results:
    """The shapes and dtypes of the kernel's results."""
    tiling, count = program.cores.tiling, len(operands.held[0])
    vectors = {name: jax.ShapeDtypeStruct((tiling.held,), jnp.float32) for name in operands.held_vectors}
    sums = jax.eval_shape(lambda vectors: program.work.start(program.cores, vectors), vectors)
    gradient: Any = jax.ShapeDtypeStruct((shares, count, tiling.width), jnp.float32)
    term: Any = jax.ShapeDtypeStruct((count, len(operands.streamed[0])), jnp.bfloat16)
    return Results(
        jax.tree.map(lambda one: jax.ShapeDtypeStruct((shares, count, *one.shape[1:]), one.dtype), sums),
        [gradient] * program.work.gradients if tiling.narrow else [],
        [term] * tiling.terms if program.writes else [],
    )


def _scratch(program: Program, operands: Operands) -> Scratch:
    """The shared memory and the barriers that each program allocates."""
    tiling, stages = program.cores.tiling, program.stages
    groups, terms, columns = tiling.warpgroups, tiling.terms, tiling.width // tiling.chunks
    staged = tiling.staged_strips if program.work.gradients else 0
    copies = 1 + terms + (0 if tiling.narrow else groups * terms)  # In a step: vectors, streamed and held.
    return Scratch(
        swizzled(stages, terms, tiling.streamed, columns),
        plgpu.SMEM((stages, *operands.streamed_vectors.shape[1:]), jnp.float32),
        swizzled(1 if tiling.narrow else stages, groups, terms, tiling.held, columns),
        swizzled(groups, staged, terms, tiling.held, STRIP) if staged else None,
        ring_for(tiling).scratch(stages, copies, groups),
    )
