"""Chooses the backend for a device and a shape."""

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
from hypdist.kernels.gpu import tilings
from hypdist.kernels.workload import Workload
from hypdist.kernels.xla.backend import Xla

Implementation = Literal["auto", "xla", "pallas", "pallas-gpu", "pallas-hopper", "pallas-tpu"]

GPU_KERNELS_SINCE = (0, 11, 2)
"""The oldest JAX that compiles the GPU kernels. No version this new supports Python 3.11."""

GPU_INTERPRETER_SINCE = (0, 12)
"""The oldest JAX that interprets them without a GPU."""

MOST_K = 64
"""The largest k for the GPU's top-k kernel, which keeps each row's best classes in registers."""

MOST_RANKED = 16
"""The most ids a row for the GPU's kernel of `label_ranks`, which keeps them all in registers."""

LEAST_LOGITS = 2**20
"""The fewest logits on one device for which "auto" times anything. With fewer, timing does not pay."""


class Unavailable(Exception):
    """Why a workload has no kernel."""


def select(implementation: Implementation, workload: Workload, tile: tuple[int, int] | None) -> Backend:
    """The backend for a workload, given the user's `implementation` and `tile`.

    A kernel that is asked for by name is interpreted on any platform but its own. If it cannot run this
    workload, XLA does, with a warning; only "pallas-hopper" raises instead.
    """
    require_choice("implementation", implementation, get_args(Implementation))
    shape = None if tile is None else tiles.checked(tile)
    if implementation in ("auto", "xla") and shape:
        # With "auto", the user's tile is for XLA, as its sizes would mean something else to a kernel.
        return Xla(tiles.fitted(shape, workload.size), workload.device.platform == "cpu")
    if implementation == "auto":
        choice = _choice(workload)
        implementation, shape = cast(Implementation, choice.implementation), choice.tile
    if implementation == "xla":
        return xla(workload, shape)
    try:
        return kernels(implementation, workload, shape)[0]
    except Unavailable as reason:
        if implementation == "pallas-hopper":
            raise UsageError(str(reason)) from None
        warnings.warn(f"{reason}; {workload.name} runs on XLA", stacklevel=2)
        return xla(workload, None)


def _choice(workload: Workload) -> Choice:
    """What "auto" picks.

    Under an active `Autotuner` all losses share one choice. It is not logged here: the code that activated
    the autotuner reports it.
    """
    autotuner = active_autotuner()
    if autotuner and workload.is_loss:
        autotuner.choice = autotuner.choice or _autotuned(workload, autotuner)
        return autotuner.choice
    choice = _autotuned(workload, autotuner or Autotuner())
    if choice.tile or workload.device.platform != "cpu":
        log_once(f"{workload.name} {choice}")
    return choice


def _autotuned(workload: Workload, autotuner: Autotuner) -> Choice:
    if workload.size.rows * workload.size.classes < LEAST_LOGITS:
        return Choice("xla", None, "there are too few logits for the choice to matter")
    if workload.device.present() is None:
        return Choice("xla", None, f"there is no {workload.device.kind} here to autotune on")
    if workload.device.platform == "cpu":
        return _autotuned_tile(workload, autotuner)
    workload = accelerators.stand_in(workload)
    baseline, *others = (xla(workload, tile) for tile in tiles.worth_timing(workload))
    try:
        others, absence = others + kernels("pallas", workload, None), ""
    except Unavailable as reason:
        absence = f"; {reason}"
    choice = cache.remembered(
        workload, lambda: accelerators.best_backend(workload, baseline, others), autotuner
    )
    return choice._replace(reason=choice.reason + absence)


def _autotuned_tile(workload: Workload, autotuner: Autotuner) -> Choice:
    if not workload.is_loss:
        return Choice("xla", None, "a CPU has one tile for it")
    # Only the rows in a tile matter, so one measurement serves any class count and any large batch. To share
    # it, round the rows up to a power of two, and put a fixed, huge number in place of the class count.
    rows = min(1 << (workload.size.rows - 1).bit_length(), tiles.CPU_ROWS)
    workload = workload._replace(size=Shape(rows, 2**30))
    return cache.remembered(
        workload, lambda: processors.best_tile(workload, tiles.worth_timing(workload)), autotuner
    )


def faster_in_bfloat16(workload: Workload, autotuner: Autotuner) -> bool:
    """Whether bfloat16 products save a CPU a tenth of this workload's time.

    It is timed, because XLA does not always use the bfloat16 instructions that a CPU has.
    """
    if not cores.has_bfloat16_units():
        return False
    in_bfloat16 = workload._replace(formula=dataclasses.replace(workload.formula, precision="bfloat16"))
    before, after = (_autotuned(one, autotuner).seconds_a_logit for one in (workload, in_bfloat16))
    return bool(before and after and after < 0.9 * before)


def xla(workload: Workload, tile: Shape | None) -> Backend:
    return Xla(
        tiles.for_xla(workload, tile), workload.device.platform == "cpu", tiles.worth_keeping(workload)
    )


def kernels(implementation: Implementation, workload: Workload, tile: Shape | None) -> list[Backend]:
    """The Pallas backends for a workload. Raises `Unavailable` if there is none.

    With a `tile`, the list has only the nearest match. Without, it has all that are worth timing, and the one
    that is likeliest to be fastest comes first.
    """
    if implementation == "pallas-tpu" or (implementation == "pallas" and workload.device.platform == "tpu"):
        return _tpu_kernels(workload, tile)
    on_hopper = workload.device.capability == tilings.HOPPER
    if implementation == "pallas-hopper" and workload.device.platform == "gpu" and not on_hopper:
        raise Unavailable(f"the Hopper kernel does not run on a {workload.device.kind}")
    return _gpu_kernels("wgmma" if on_hopper or implementation == "pallas-hopper" else "mma", workload, tile)


def _gpu_kernels(instruction: tilings.Instruction, workload: Workload, tile: Shape | None) -> list[Backend]:
    interpret = workload.device.platform != "gpu"
    if jax.__version_info__ < (needed := GPU_INTERPRETER_SINCE if interpret else GPU_KERNELS_SINCE):
        where = " to be interpreted" if interpret else ""
        raise Unavailable(f"the GPU kernels need jax {'.'.join(map(str, needed))} or newer{where}")
    if workload.dtype != jnp.float32:
        raise Unavailable(f"the GPU kernels compute in float32, not {workload.dtype}")
    if not interpret and (workload.device.capability or (0, 0)) < (8, 0):
        raise Unavailable(f"the GPU kernels need an NVIDIA card from Ampere on, not a {workload.device.kind}")
    if workload.k > MOST_K:
        raise Unavailable(f"the GPU kernels find up to {MOST_K} classes a row, not {workload.k}")
    if workload.ranked > MOST_RANKED:
        raise Unavailable(f"the GPU kernels take up to {MOST_RANKED} labels and excluded classes a row")
    from hypdist.kernels.gpu.backend import Gpu

    found = tilings.candidates(workload, instruction)
    if tile:
        found = [tilings.nearest(found, tile)]
    return [Gpu(tiles.for_gpu(workload, tiling), tiling, interpret) for tiling in found]


def _tpu_kernels(workload: Workload, tile: Shape | None) -> list[Backend]:
    if not workload.is_loss:
        raise Unavailable(f"TPUs have no kernel for {workload.name}")
    if tile and any(size % 128 for size in tile):
        raise UsageError(f"the TPU kernel's tile must be multiples of 128, not {tuple(tile)}")
    from hypdist.kernels.tpu.backend import Tpu

    rows = 128 if workload.size.rows <= 128 else 256
    found = [tile] if tile else [Shape(rows, classes) for classes in (512, 1024, 256)]
    return [
        Tpu(tiles.for_tpu(workload, one), one, interpret=workload.device.platform != "tpu") for one in found
    ]
