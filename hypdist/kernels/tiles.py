"""How many rows and classes a backend takes at a time."""

from __future__ import annotations

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Shape
from hypdist.kernels.gpu.tilings import Tiling
from hypdist.kernels.workload import Workload
from hypdist.sharding.layout import round_up

CPU_ROWS = 512

# Each of these describes XLA's tiles as (most rows, most classes, the logits in each tile that is timed).

_ON_A_CPU = CPU_ROWS, 2**13, (2**17, 2**16, 2**19)
"""Tiles of 2¹⁷ and 2¹⁶ logits suit a core's own cache. One of 2¹⁹ has work for several threads."""

_ON_AN_ACCELERATOR = 4096, 2**17, (2**26, 2**22)
"""A tile of 2²⁶ logits is so large that launching it, and moving the batch's rows for it, hardly count. One
of 2²² stays in the L2 cache."""


def checked(tile: tuple[int, int]) -> Shape:
    if not (isinstance(tile, tuple) and len(tile) == 2 and all(isinstance(n, int) and n > 0 for n in tile)):
        raise UsageError(f"tile must be two positive integers (rows, classes), not {tile!r}")
    return Shape(*tile)


def fitted(block: Shape, work: Shape, row_multiple: int = 1) -> Shape:
    """`block`, no larger than the work, with the rows spread evenly so that few are padding."""
    row_blocks = -(-work.rows // block.rows)
    return Shape(round_up(-(-work.rows // row_blocks), row_multiple), min(block.classes, work.classes))


def for_xla(workload: Workload, wanted: Shape | None) -> Shape:
    """XLA's tile: the `wanted` one or else the default, adjusted to fit the workload."""
    on_cpu, work = workload.device.platform == "cpu", workload.size
    if on_cpu and workload.k:  # Longer: each row of a tile pays for a selection.
        return fitted(Shape(64, 8192 if work.rows > 2 else 2**16), work)
    if on_cpu and workload.ranked:
        # Short, as the labels' own logits cost one more block. But each tile pays for a row's excluded ids,
        # and one of a few rows is hardly worth its turn of the loop.
        least_classes = 1024 if work.rows > 16 else 4096
        wanted = Shape(128, _aligned(max(least_classes, 4 * workload.ranked), on_cpu))
    rows, classes = wanted or worth_timing(workload)[0]
    blocks = -(-work.classes // classes)
    # A last block that is not full costs as much as a full one. If that wastes over 1%, even the blocks out.
    if blocks * classes > 1.01 * work.classes:
        classes = _aligned(-(-work.classes // blocks), on_cpu)
    # A product with a single row may round equal classes unequally, which would break their tie in a rank.
    return fitted(Shape(rows, classes), work, row_multiple=2 if workload.ranked else 1)


def worth_timing(workload: Workload) -> list[Shape]:
    """XLA's tiles, the default first."""
    on_cpu = workload.device.platform == "cpu"
    most_rows, most_classes, sizes = _ON_A_CPU if on_cpu else _ON_AN_ACCELERATOR
    rows = min(most_rows, workload.size.rows)
    found = (Shape(rows, _aligned(min(logits // rows, most_classes), on_cpu)) for logits in sizes)
    return list(dict.fromkeys(found))


def worth_keeping(workload: Workload) -> bool:
    """Whether a device keeps its products for the backward pass.

    Up to dim 128, products that no longer fit the cache are recomputed as quickly as they are read back. At
    any dim, glibc maps a buffer of over 32 MiB afresh at every call, and its page faults cost more than
    recomputing does.
    """
    most_mib = 24 if workload.dim > 128 else 4
    return workload.size.rows * workload.size.classes * workload.dtype.itemsize <= most_mib * 2**20


def _aligned(classes: int, on_cpu: bool) -> int:
    # On a CPU an odd multiple of 16: with a stride of a power of two, a tile's rows share cache sets.
    return round_up(classes, 16) | 16 if on_cpu else round_up(classes, 64)


def for_gpu(workload: Workload, tiling: Tiling) -> Shape:
    """The block that a GPU kernel takes in one launch."""
    if tiling.narrow or not workload.is_loss:
        return _for_kernel(workload, tiling.tile, 2**15)
    # A wide tiling (see `gpu.backend`) writes out the gradient of X · W for the whole block. Limit that to
    # 128 MiB: 2²⁶ bfloat16 numbers.
    rows = min(workload.size.rows, 2**13)
    return _for_kernel(workload, tiling.tile, rows, 2**26 // tiling.terms // rows)


def for_tpu(workload: Workload, tile: Shape) -> Shape:
    """The block that a TPU kernel takes in one launch. Its rows' gradient takes 2 MiB of VMEM."""
    rows = 2**19 // max(workload.dim, 128)
    return fitted(_for_kernel(workload, tile, max(rows, tile.rows)), workload.size, tile.rows)


def _for_kernel(workload: Workload, tile: Shape, rows: int, most_classes: int = 2**22) -> Shape:
    """A block of up to `rows` rows, and of as many classes as have 16 MiB of float32 planes."""
    classes = 2**22 // max(workload.dim, 64)
    if workload.device.platform == "gpu":
        classes = max(classes, 2**13)  # Fewer would not fill the card.
    classes = min(classes, most_classes)
    return fitted(Shape(rows, round_up(classes, tile.classes)), workload.size)
