"""How many rows and classes a back end takes at a time."""

from __future__ import annotations

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Shape
from hypdist.kernels.job import Device, Job
from hypdist.sharding.layout import round_up

KEPT_BYTES = 24 * 2**20
"""The most of its products that a device keeps for the backward pass. glibc maps a buffer of over 32 MiB
afresh at every call, and its page faults cost more than the products do."""


def checked(tile: tuple[int, int]) -> Shape:
    if not (isinstance(tile, tuple) and len(tile) == 2 and all(isinstance(n, int) and n > 0 for n in tile)):
        raise UsageError(f"tile must be two positive integers (rows, classes), not {tile!r}")
    return Shape(*tile)


def fitted(block: Shape, work: Shape, row_multiple: int = 1) -> Shape:
    """`block`, no larger than the work, with the rows spread evenly so that few are padding."""
    row_blocks = -(-work.rows // block.rows)
    return Shape(round_up(-(-work.rows // row_blocks), row_multiple), min(block.classes, work.classes))


def for_xla(device: Device, work: Shape) -> Shape:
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


def for_ranking(device: Device, rows: int) -> tuple[int, int] | None:
    """On a CPU, longer than the loss's tile, because each row of each tile pays for a selection."""
    return (64, 8192 if rows > 2 else 2**16) if device.platform == "cpu" else None


def for_pallas(tile: Shape, job: Job, rows: int, classes: int | None = None) -> Shape:
    """A kernel's block: as many classes as have 16 MiB of planes, and no more than `classes`."""
    most = min(2**22 // max(job.dim, 64), classes or 2**22)
    return fitted(Shape(max(rows, tile.rows), round_up(most, tile.classes)), job.work, tile.rows)
