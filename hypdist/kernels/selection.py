"""Chooses the back end for a device and a shape."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Literal, cast, get_args

import jax
import jax.numpy as jnp

from hypdist import cores
from hypdist.errors import UsageError, require_choice
from hypdist.kernels import tiles
from hypdist.kernels.autotuning import accelerators, cache, processors
from hypdist.kernels.autotuning.choices import Autotuner, Choice, active_autotuner, log_once
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Shape
from hypdist.kernels.gpu import configs
from hypdist.kernels.job import Job
from hypdist.kernels.xla.backend import Xla

Implementation = Literal["auto", "xla", "pallas", "pallas-gpu", "pallas-hopper", "pallas-tpu"]

GPU_KERNELS_SINCE = (0, 11, 2)
"""The version of JAX. Python 3.11 has only older ones."""

MOST_K = 64
"""The GPU kernel keeps each row's best classes in registers."""

LEAST_LOGITS = 2**20
"""On a device. With fewer, no choice saves what it costs to measure, so "auto" measures nothing."""


class Unavailable(Exception):
    """Why a job has no kernel."""


def select(implementation: Implementation, job: Job, tile: tuple[int, int] | None) -> Backend:
    """A kernel that is asked for by name is interpreted on any platform but its own."""
    require_choice("implementation", implementation, get_args(Implementation))
    shape = None if tile is None else tiles.checked(tile)
    if implementation in ("auto", "xla") and shape:
        # With "auto", the user's tile is for XLA, as its sizes would mean something else to a kernel.
        return Xla(tiles.fitted(shape, job.work), job.device.platform == "cpu")
    if implementation == "auto":
        choice = _choice(job)
        implementation, shape = cast(Implementation, choice.implementation), choice.tile
    if implementation == "xla":
        return xla(job, shape)
    try:
        return kernels(implementation, job, shape)[0]
    except Unavailable as reason:
        if implementation == "pallas-hopper":
            raise UsageError(str(reason)) from None
        warnings.warn(f"{reason}; {job.name} runs on XLA", stacklevel=2)
        return xla(job, None)


def _choice(job: Job) -> Choice:
    autotuner = active_autotuner()
    if autotuner and not job.k:
        autotuner.choice = autotuner.choice or _autotuned(job, autotuner)
        return autotuner.choice
    choice = _autotuned(job, autotuner or Autotuner())
    if choice.tile or job.device.platform != "cpu":
        log_once(f"{job.name} {choice}")
    return choice


def _autotuned(job: Job, autotuner: Autotuner) -> Choice:
    if job.work.rows * job.work.classes < LEAST_LOGITS:
        return Choice("xla", None, "there are too few logits for the choice to matter")
    if job.device.present() is None:
        return Choice("xla", None, f"there is no {job.device.kind} here to autotune on")
    if job.device.platform == "cpu":
        return _autotuned_tile(job, autotuner)
    job = accelerators.stand_in(job)
    baseline, *others = (xla(job, tile) for tile in tiles.worth_timing(job))
    try:
        others, absence = others + kernels("pallas", job, None), ""
    except Unavailable as reason:
        absence = f"; {reason}"
    choice = cache.remembered(job, lambda: accelerators.best_backend(job, baseline, others), autotuner)
    return choice._replace(reason=choice.reason + absence)


def _autotuned_tile(job: Job, autotuner: Autotuner) -> Choice:
    if job.k:
        return Choice("xla", None, "a CPU has one tile for it")
    # Only the rows in a tile matter, so one measurement serves any class count and any large batch.
    rows = min(1 << (job.work.rows - 1).bit_length(), tiles.CPU_ROWS)
    job = job._replace(work=Shape(rows, 2**30))
    return cache.remembered(job, lambda: processors.best_tile(job, tiles.worth_timing(job)), autotuner)


def faster_in_bfloat16(job: Job, autotuner: Autotuner) -> bool:
    """Whether bfloat16 products save a CPU a tenth of this job's time. Not every XLA uses its units."""
    if not cores.has_bfloat16_units():
        return False
    in_bfloat16 = job._replace(formula=dataclasses.replace(job.formula, precision="bfloat16"))
    before, after = (_autotuned(one, autotuner).seconds_a_logit for one in (job, in_bfloat16))
    return bool(before and after and after < 0.9 * before)


def xla(job: Job, tile: Shape | None) -> Backend:
    return Xla(tiles.for_xla(job, tile), job.device.platform == "cpu", tiles.worth_keeping(job))


def kernels(implementation: Implementation, job: Job, tile: Shape | None) -> list[Backend]:
    """The one with this tile; or without a tile, those that are worth timing, the likeliest first."""
    if implementation == "pallas-tpu" or (implementation == "pallas" and job.device.platform == "tpu"):
        return _tpu_kernels(job, tile)
    on_hopper = job.device.capability == configs.HOPPER
    if implementation == "pallas-hopper" and job.device.platform == "gpu" and not on_hopper:
        raise Unavailable(f"the Hopper kernel does not run on a {job.device.kind}")
    return _gpu_kernels("wgmma" if on_hopper or implementation == "pallas-hopper" else "mma", job, tile)


def _gpu_kernels(instruction: configs.Instruction, job: Job, tile: Shape | None) -> list[Backend]:
    interpret = job.device.platform != "gpu"
    if jax.__version_info__ < GPU_KERNELS_SINCE:
        raise Unavailable(f"the GPU kernels need jax {'.'.join(map(str, GPU_KERNELS_SINCE))} or newer")
    if job.dtype != jnp.float32:
        raise Unavailable(f"the GPU kernels compute in float32, not {job.dtype}")
    if not interpret and (job.device.capability or (0, 0)) < (8, 0):
        raise Unavailable(f"the GPU kernels need an NVIDIA card from Ampere on, not a {job.device.kind}")
    if job.k > MOST_K:
        raise Unavailable(f"the GPU kernels find up to {MOST_K} classes a row, not {job.k}")
    from hypdist.kernels.gpu.backend import Gpu

    found = configs.candidates(job, instruction)
    if tile:
        found = [configs.nearest(found, tile)]
    return [Gpu(tiles.for_gpu(job, config), config, interpret) for config in found]


def _tpu_kernels(job: Job, tile: Shape | None) -> list[Backend]:
    if job.k:
        raise Unavailable("TPUs have no kernel for top_k")
    if tile and any(size % 128 for size in tile):
        raise UsageError(f"the TPU kernel's tile must be multiples of 128, not {tuple(tile)}")
    from hypdist.kernels.tpu.backend import Tpu

    rows = 128 if job.work.rows <= 128 else 256
    found = [tile] if tile else [Shape(rows, classes) for classes in (512, 1024, 256)]
    return [Tpu(tiles.for_tpu(job, one), one, interpret=job.device.platform != "tpu") for one in found]
