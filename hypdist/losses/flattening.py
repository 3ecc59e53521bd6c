"""Flattens a batch's leading axes into rows, without moving any between devices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from hypdist.sharding.layout import Axes, Layout, axis_names


@dataclasses.dataclass(frozen=True)
class Flattening:
    """An order for the rows of a batch, such as (sequences, positions), in which each device's are together.

    If the positions are split over devices, a plain reshape would interleave the devices' rows, and XLA would
    send them around. So each leading axis is cut into its shards first, and the shards' axes go to the front.
    """

    shape: tuple[int, ...]
    """The batch's leading axes."""
    cut: tuple[int, ...]
    """The same, with each axis replaced by the sizes of the mesh axes that split it, and what is left."""
    order: tuple[int, ...]
    """The permutation of `cut` that brings the mesh axes to the front."""

    @classmethod
    def of(cls, shape: tuple[int, ...], spec: Sequence[Axes], layout: Layout) -> Flattening:
        """`spec` has the mesh axes that split each leading axis."""
        cut: list[int] = []
        places: dict[str, int] = {}
        for size, axes in zip(shape, spec, strict=True):
            for name in axis_names(axes):
                if size % layout.mesh.shape[name] == 0:
                    places[name] = len(cut)
                    cut.append(layout.mesh.shape[name])
                    size //= cut[-1]
            cut.append(size)
        # Rows that are split along a class axis are gathered along it, so those axes come last.
        front = [places[name] for name in (*layout.batch_axes, *layout.class_axes) if name in places]
        return cls(shape, tuple(cut), (*front, *(axis for axis in range(len(cut)) if axis not in front)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flatten(self, array: Array) -> Array:
        """From (*shape, width), or from `shape` alone, to (rows, width)."""
        return array.reshape(*self.cut, -1).transpose(*self.order, len(self.cut)).reshape(self.size, -1)

    def restore(self, rows: Array) -> Array:
        """From (rows, ...) to (*shape, ...)."""
        in_order = rows.reshape(*(self.cut[axis] for axis in self.order), -1)
        inverse = np.argsort(self.order).tolist()
        return in_order.transpose(*inverse, len(self.cut)).reshape((*self.shape, *rows.shape[1:]))
