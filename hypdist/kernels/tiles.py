"""How many rows and classes a backend takes at a time."""

from __future__ import annotations

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Shape
from hypdist.kernels.gpu.tilings import Tiling
from hypdist.kernels.workload import Workload
from hypdist.sharding.layout import round_up

CPU_ROWS = 512

_ON_A_CPU = CPU_ROWS, 2**13, (2**17, 2**16, 2**19)
"""The most rows and classes in XLA's tile, and its logits. The first two suit a core's own cache, and the
last has work for several threads."""

_ON_AN_ACCELERATOR = 4096, 2**17, (2**26, 2**22)
"""The same. The first tile is so large that launching, and the bytes that each block moves for the batch's
rows, hardly count. The second stays in the L2 cache."""


def checked(tile: tuple[int, int]) -> Shape:
    if not (isinstance(tile, tuple) and len(tile) == 2 and all(isinstance(n, int) and n > 0 for n in tile)):
        raise UsageError(f"tile must be two positive integers (rows, classes), not {tile!r}")
    return Shape(*tile)


def fitted(block: Shape, work: Shape, row_multiple: int = 1) -> Shape:
    """`block`, no larger than the work, with the rows spread evenly so that few are padding."""
    row_blocks = -(-work.rows // block.rows)
    return Shape(round_up(-(-work.rows // row_blocks), row_multiple), min(block.classes, work.classes))


def for_xla(workload: Workload, wanted: Shape | None) -> Shape:
    """About the `wanted` tile, or the default. A last block that is not full costs as much as any."""
    on_cpu, work = workload.device.platform == "cpu", workload.size
    if workload.k and on_cpu:  # Longer, because each row of each tile pays for a selection.
        return fitted(Shape(64, 8192 if work.rows > 2 else 2**16), work)
    rows, classes = wanted or worth_timing(workload)[0]
    blocks = -(-work.classes // classes)
    if blocks * classes > 1.01 * work.classes:  # So where that would show, the blocks share evenly.
        classes = _aligned(-(-work.classes // blocks), on_cpu)
    return fitted(Shape(rows, classes), work)


def worth_timing(workload: Workload) -> list[Shape]:
    """XLA's tiles, the default first."""
    on_cpu = workload.device.platform == "cpu"
    most_rows, most_classes, sizes = _ON_A_CPU if on_cpu else _ON_AN_ACCELERATOR
    rows = min(most_rows, workload.size.rows)
    found = (Shape(rows, _aligned(min(logits // rows, most_classes), on_cpu)) for logits in sizes)
    return list(dict.fromkeys(found))


def worth_keeping(workload: Workload) -> bool:
    """Whether a device keeps its products for the backward pass.

    Once they leave the cache, narrow ones are made again as quickly as they are read. And glibc maps a buffer
    of over 32 MiB afresh at every call, whose page faults cost more than any products do.
    """
    most_mib = 24 if workload.dim > 128 else 4
    return workload.size.rows * workload.size.classes * workload.dtype.itemsize <= most_mib * 2**20


def _aligned(classes: int, on_cpu: bool) -> int:
    # On a CPU an odd multiple of 16: with a stride of a power of two, a tile's rows share cache sets.
    return round_up(classes, 16) | 16 if on_cpu else round_up(classes, 64)


def for_gpu(workload: Workload, tiling: Tiling) -> Shape:
    """A kernel's block."""
    if tiling.narrow or workload.k:
        return _for_kernel(workload, tiling.tile, 2**15)
    rows = min(workload.size.rows, 2**13)  # The gradient of X · W is written out, and takes 128 MiB at most.
    return _for_kernel(workload, tiling.tile, rows, 2**26 // tiling.terms // rows)


def for_tpu(workload: Workload, tile: Shape) -> Shape:
    """A kernel's block, whose rows' gradient takes 2 MiB of VMEM."""
    rows = 2**19 // max(workload.dim, 128)
    return fitted(_for_kernel(workload, tile, max(rows, tile.rows)), workload.size, tile.rows)


def _for_kernel(workload: Workload, tile: Shape, rows: int, classes: int = 2**22) -> Shape:
    """With as many classes as have 16 MiB of planes, or 8,192 to fill a card, and no more than `classes`."""
    classes = min(max(2**22 // max(workload.dim, 64), 2**13 * (workload.device.platform == "gpu")), classes)
    return fitted(Shape(rows, round_up(classes, tile.classes)), workload.size)
