"""Chooses the back end for a device and a shape."""

from __future__ import annotations

import warnings
from typing import Literal, get_args

import jax.numpy as jnp

from hypdist.errors import UsageError, require_choice
from hypdist.kernels import products, tiles, trials, verdicts
from hypdist.kernels.backend import Backend, Xla
from hypdist.kernels.blocks import Shape
from hypdist.kernels.job import Job

Implementation = Literal["auto", "xla", "pallas", "pallas-gpu", "pallas-hopper", "pallas-tpu"]

HOPPER_SINCE = (0, 11, 2)

LEAST_LOGITS = 2**20
"""With fewer, launching costs more than any kernel saves, so "auto" spares the trial."""


class Unavailable(Exception):
    """Why a job has no kernel."""


def select(implementation: Implementation, job: Job, tile: tuple[int, int] | None) -> Backend:
    """A kernel that is asked for by name is interpreted on any platform but its own."""
    require_choice("implementation", implementation, get_args(Implementation))
    shape = None if tile is None else tiles.checked(tile)
    if implementation == "auto":
        # A tile of the user's own is for the XLA path, as its sizes would mean something else to a kernel.
        chosen = shape is None and job.device.platform != "cpu" and verdict(job).kernel
        implementation = "pallas" if chosen else "xla"
    if implementation == "xla":
        return xla(job, shape)
    try:
        return kernel(implementation, job, shape)
    except Unavailable as reason:
        if implementation == "pallas-hopper":
            raise UsageError(str(reason)) from None
        warnings.warn(f"{reason}; the loss runs on XLA", stacklevel=2)
        return xla(job, None)


def verdict(job: Job) -> verdicts.Verdict:
    """Whether "auto" takes the kernel on an accelerator."""
    if job.work.rows * job.work.classes < LEAST_LOGITS:
        return verdicts.noted(verdicts.Verdict(False, "there are too few logits for a kernel to matter"))
    job = trials.rounded(job)
    try:
        candidate = kernel("pallas", job, None)
    except Unavailable as reason:
        return verdicts.noted(verdicts.Verdict(False, str(reason)))
    if job.device.present() is None:
        return verdicts.noted(
            verdicts.Verdict(False, f"there is no {job.device.kind} here to try a kernel on")
        )
    return verdicts.reached(job, lambda: trials.trial(job, candidate, xla(job, None)))


def xla(job: Job, tile: Shape | None) -> Backend:
    small = tile is None and job.work.rows * job.work.classes * job.dtype.itemsize <= tiles.KEPT_BYTES
    return Xla(tiles.fitted(tile or tiles.for_xla(job.device, job.work), job.work), keeps_products=small)


def kernel(implementation: Implementation, job: Job, tile: Shape | None) -> Backend:
    if implementation == "pallas-tpu" or (implementation == "pallas" and job.device.platform == "tpu"):
        return _mosaic(job, tile)
    if implementation == "pallas-hopper":
        return _hopper(job, tile)
    if job.device.is_hopper:
        try:
            return _hopper(job, None)  # A tile that was written for Triton means nothing here.
        except Unavailable:
            pass
    return _triton(job, tile)


def _hopper(job: Job, tile: Shape | None) -> Backend:
    from jax import __version_info__

    if __version_info__ < HOPPER_SINCE:
        raise Unavailable(f"the Hopper kernel needs jax {'.'.join(map(str, HOPPER_SINCE))} or newer")
    if job.dtype != jnp.float32:
        raise Unavailable(f"the Hopper kernel computes in float32, not {job.dtype}")
    if job.device.platform == "gpu" and not job.device.is_hopper:
        raise Unavailable(f"the Hopper kernel does not run on a {job.device.kind}")
    from hypdist.kernels.hopper import Hopper
    from hypdist.kernels.hopper_pipeline import is_narrow

    terms = products.TERMS[job.formula.precision]
    narrow = is_narrow(job.dim, terms)
    tile = tile or Shape(64, 64)
    if tile not in ((64, 64), (64, 128)):
        raise UsageError(f"the Hopper kernel's tile must be (64, 64) or (64, 128), not {tuple(tile)}")
    # A wide block's gradient of X · W is written out, and takes 128 MiB at most.
    rows = min(job.work.rows, 2**15 if narrow else 2**13)
    block = tiles.for_pallas(tile, job, rows, None if narrow else 2**26 // terms // rows)
    return Hopper(block, tile.classes, interpret=job.device.platform != "gpu")


def _triton(job: Job, tile: Shape | None) -> Backend:
    try:
        from hypdist.kernels.pallas_gpu import Triton
    except ImportError:
        raise Unavailable("this JAX has no Pallas Triton back end") from None

    if tile and any(size < 16 or size & (size - 1) for size in tile):
        raise UsageError(f"the GPU kernel's tile must be powers of two from 16, not {tuple(tile)}")
    interpret = job.device.platform != "gpu"
    if not (interpret or tile or (job.formula.precision == "bfloat16" and job.dim <= 128)):
        raise Unavailable("the Triton kernel spills registers, but for bfloat16 products up to dim 128")
    # A program holds a tile's logits and a (classes, dim) sum in registers.
    tile = tile or (Shape(32, 32) if job.dim <= 128 else Shape(16, 32))
    return Triton(tiles.for_pallas(tile, job, 2**15), tile, interpret=interpret)


def _mosaic(job: Job, tile: Shape | None) -> Backend:
    from hypdist.kernels.pallas_tpu import Mosaic

    tile = tile or Shape(128 if job.work.rows <= 128 else 256, 512)
    if any(size % 128 for size in tile):
        raise UsageError(f"the TPU kernel's tile must be multiples of 128, not {tuple(tile)}")
    block = tiles.for_pallas(tile, job, 2**19 // max(job.dim, 128))  # 2 MiB of VMEM for its row gradient.
    return Mosaic(block, tile, interpret=job.device.platform != "tpu")
