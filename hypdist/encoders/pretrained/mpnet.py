"""What MPNet adds to BERT: a bias on attention, learned for each head and range of distances."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

BUCKETS = 32
_FARTHEST = 128
"""Longer distances are all in the last bucket."""


def _bucket(offset: int) -> int:
    """Of a key that is `offset` tokens after its query. Half of the buckets are for each direction.

    Distances below 8 have one each. From there on, each bucket starts √2 times as far as the last.
    """
    distance = abs(offset)
    bucket = distance if distance < 8 else min(7 + (distance**2 // 64).bit_length(), 15)
    return bucket + 16 if offset > 0 else bucket


_BUCKET_BY_OFFSET = np.array([_bucket(offset) for offset in range(-_FARTHEST, _FARTHEST + 1)], np.int32)


class RelativeBias(nnx.Module):
    """All layers share it."""

    def __init__(self, heads: int) -> None:
        self.table = nnx.Param(jnp.zeros((BUCKETS, heads)))

    def __call__(self, positions: Array) -> Array:
        """From (rows, length) to (rows, heads, queries, keys)."""
        offsets = jnp.clip(positions[:, None, :] - positions[:, :, None], -_FARTHEST, _FARTHEST)
        by_offset = jnp.take(self.table[...], _BUCKET_BY_OFFSET, axis=0)
        return jnp.take(by_offset, offsets + _FARTHEST, axis=0).transpose(0, 3, 1, 2)
