"""Chooses the back end and its tile for a device and a shape."""

from __future__ import annotations

import warnings
from typing import Literal, NamedTuple, get_args

import jax
from jax.sharding import AbstractMesh

from hypdist.errors import UsageError, require_choice
from hypdist.kernels.backend import Backend, Xla
from hypdist.kernels.blocks import Shape
from hypdist.sharding.layout import round_up

Implementation = Literal["auto", "xla", "pallas", "pallas-gpu", "pallas-tpu"]

PALLAS_VERIFIED: frozenset[str] = frozenset()
"""The `device_kind`s on which tools/benchmark.py has found the Pallas kernel right, and faster than XLA."""

KEPT_BYTES = 24 * 2**20
"""The most of its products that a device keeps for the backward pass. glibc maps a buffer of over 32 MiB
afresh at every call, and its page faults cost more than the products do."""


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str

    @classmethod
    def of(cls, mesh: AbstractMesh) -> Device:
        """The mesh's kind of device, which need not be present; without a mesh, JAX's default one."""
        device = mesh.abstract_device or jax.devices()[0]
        return cls("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind)


def select(
    implementation: Implementation,
    device: Device,
    work: Shape,
    dim: int,
    tile: tuple[int, int] | None,
    itemsize: int = 4,
) -> Backend:
    """The back end for one device's `work`. A Pallas kernel is interpreted on any platform but its own."""
    require_choice("implementation", implementation, get_args(Implementation))
    shape = None if tile is None else checked_tile(tile)
    if implementation == "auto":
        implementation = "pallas" if device.kind in PALLAS_VERIFIED else "xla"
    if implementation == "pallas":
        implementation = "pallas-tpu" if device.platform == "tpu" else "pallas-gpu"
    if implementation == "pallas-tpu":
        return _mosaic(device, work, dim, shape)
    if implementation == "pallas-gpu":
        try:
            return _triton(device, work, dim, shape)
        except ImportError:
            warnings.warn("this JAX has no Pallas Triton back end; the loss runs on XLA", stacklevel=2)
            shape = None
    small = shape is None and work.rows * work.classes * itemsize <= KEPT_BYTES
    return Xla(fitted(shape or xla_tile(device, work), work), keeps_products=small)


def checked_tile(tile: tuple[int, int]) -> Shape:
    if not (isinstance(tile, tuple) and len(tile) == 2 and all(isinstance(n, int) and n > 0 for n in tile)):
        raise UsageError(f"tile must be two positive integers (rows, classes), not {tile!r}")
    return Shape(*tile)


def fitted(block: Shape, work: Shape, row_multiple: int = 1) -> Shape:
    """`block`, no larger than the work, with the rows spread evenly so that few are padding."""
    row_blocks = -(-work.rows // block.rows)
    return Shape(round_up(-(-work.rows // row_blocks), row_multiple), min(block.classes, work.classes))


def xla_tile(device: Device, work: Shape) -> Shape:
    """A CPU's tile stays in its cache. An accelerator's is large enough to hide the cost of launching."""
    rows, logits, most = (512, 2**19, 2**13) if device.platform == "cpu" else (4096, 2**24, 2**17)
    rows = min(rows, work.rows)
    classes = min(round_up(logits // rows, 128), most)
    if (blocks := -(-work.classes // classes)) <= 16:
        classes = -(
            -work.classes // blocks
        )  # Even, since a last block that is not full costs as much as any.
    # On a CPU an odd multiple of 16: with a stride of a power of two, a tile's rows share cache sets.
    return Shape(rows, round_up(classes, 16) | 16 if device.platform == "cpu" else round_up(classes, 64))


def ranking_tile(device: Device) -> tuple[int, int] | None:
    """On a CPU, longer than the loss's tile, because each row of each tile pays for a selection."""
    return (64, 8192) if device.platform == "cpu" else None


def _pallas_block(tile: Shape, work: Shape, dim: int, max_rows: int) -> Shape:
    """As many classes as have 16 MiB of planes."""
    return fitted(
        Shape(max(max_rows, tile.rows), round_up(2**22 // max(dim, 64), tile.classes)), work, tile.rows
    )


def _triton(device: Device, work: Shape, dim: int, tile: Shape | None) -> Backend:
    from hypdist.kernels.pallas_gpu import Triton

    # A program holds a tile's logits and a (classes, dim) sum in registers.
    tile = tile or (Shape(64, 128) if dim <= 64 else Shape(64, 64) if dim <= 128 else Shape(16, 32))
    if any(size < 16 or size & (size - 1) for size in tile):
        raise UsageError(f"the GPU kernel's tile must be powers of two from 16, not {tuple(tile)}")
    return Triton(_pallas_block(tile, work, dim, 2**15), tile, interpret=device.platform != "gpu")


def _mosaic(device: Device, work: Shape, dim: int, tile: Shape | None) -> Backend:
    from hypdist.kernels.pallas_tpu import Mosaic

    tile = tile or Shape(128 if work.rows <= 128 else 256, 512)
    if any(size % 128 for size in tile):
        raise UsageError(f"the TPU kernel's tile must be multiples of 128, not {tuple(tile)}")
    # 2 MiB of VMEM for the block's row gradient.
    return Mosaic(
        _pallas_block(tile, work, dim, 2**19 // max(dim, 128)), tile, interpret=device.platform != "tpu"
    )
