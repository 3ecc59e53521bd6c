"""What XLA prepares for a launch: both matrices, padded and split into terms, and which tiles to mask."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hypdist.kernels import products
from hypdist.kernels.gpu.tilings import Tiling
from hypdist.kernels.tile import NO_LOGIT, Planes, Queries, log_weights
from hypdist.sharding.layout import pad_rows

_PADDING = {"floor": 2.0, "peak": -NO_LOGIT}
"""For a padding row: a floor that keeps every link finite, and a peak that makes its exponentials 0."""


class Side(NamedTuple):
    """The batch's rows, or a block's classes."""

    space: Array  # (count, dim)
    vectors: dict[str, Array]
    """float32, (count,) each."""
    ids: Array
    """(count, columns): a class's own id, or those that a row leaves out; −1 for none."""

    @classmethod
    def of_rows(cls, queries: Queries, **further: Array) -> Side:
        """A row's label is left out like its excluded classes, as the loss scores it apart."""
        left_out = jnp.stack([queries.labels, *queries.excluded], axis=1)
        return cls(queries.space, {"time": queries.time, "floor": queries.floor, **further}, left_out)

    @classmethod
    def of_classes(cls, planes: Planes, ids: Array, unit: float, **further: Array) -> Side:
        """The classes' side. `unit` is the link's `Spelling.unit`, which is folded into their scales."""
        vectors = {"time": planes.time, "scale": planes.scale * unit, "offset": planes.offset}
        if (log_weight := log_weights(planes)) is not None:
            vectors["log_weight"] = log_weight
        return cls(planes.space, vectors | further, ids[:, None])

    def padded(self, multiple: int) -> Side:
        vectors = {name: pad_rows(one, multiple, _PADDING.get(name, 0)) for name, one in self.vectors.items()}
        return Side(pad_rows(self.space, multiple), vectors, pad_rows(self.ids, multiple, -1))

    def terms(self, tiling: Tiling) -> list[Array]:
        """`space`, split into bfloat16 terms of shape (count, tiling.width)."""
        space = jnp.pad(self.space, [(0, 0), (0, tiling.width - self.space.shape[1])])
        return products.split(space, tiling.terms)

    def vectors_by_tile(self, size: int) -> Array:
        """The vectors as one (tiles, vectors, size) array, so that one copy brings all that a tile needs.

        The copy needs an even number of vectors, so an odd number gets one more, of zeros.
        """
        tiles = jnp.stack([vector.reshape(-1, size) for vector in self.vectors.values()], axis=1)
        return jnp.pad(tiles, [(0, 0), (0, len(self.vectors) % 2), (0, 0)])


def tiles_to_mask(rows: Side, classes: Side, tile_rows: int, tile_classes: int) -> Array:
    """(row tiles, class tiles): 1 where a tile has a padding class, or one that some row leaves out."""
    ids = classes.ids.reshape(-1, tile_classes)
    lowest, highest = ids.min(axis=1), ids.max(axis=1)
    left_out = rows.ids.reshape(len(rows.ids) // tile_rows, -1, 1)
    among_them = jnp.any((lowest <= left_out) & (left_out <= highest), axis=1)
    return (among_them | (lowest < 0)).astype(jnp.int32)
