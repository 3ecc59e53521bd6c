"""The two ways in which a step updates only the batch's rows of a sharded table."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.encoders.bag import sums
from hypdist.encoders.bag.batches import Packed
from hypdist.encoders.bag.network import BagEncoder
from hypdist.encoders.updates import EncoderUpdate, Forward
from hypdist.optim.in_place import InPlace


class TouchedRows(EncoderUpdate):
    """The rows are gathered and differentiated, for an optimizer that needs the whole gradient first."""

    summary = "row-sparse embedding"

    def __init__(
        self, encoder: BagEncoder, model: nnx.Module, optimizer: nnx.Optimizer, inputs: Sequence[Packed]
    ) -> None:
        super().__init__(encoder, model, optimizer, inputs)
        ids = jnp.concatenate([features.ids for features in inputs])
        self.touched = {encoder: lax.with_sharding_constraint(ids, P())}


class RowsInPlace(EncoderUpdate):
    """The sums are made beforehand, and each device updates its own rows from their gradient."""

    summary = "row-sparse embedding"

    def __init__(
        self, encoder: BagEncoder, model: nnx.Module, optimizer: nnx.Optimizer, inputs: Sequence[Packed]
    ) -> None:
        super().__init__(encoder, model, optimizer, inputs)
        self.in_place = self._bag = encoder
        self._rows = InPlace(model, optimizer, encoder)
        self._entries = encoder.weighted(*inputs)
        self.computed = sums.sums(encoder, self._entries, sum(len(features.lengths) for features in inputs))

    def output(self, forward: Forward, computed: Array | None) -> Array:
        assert computed is not None
        return self._bag.sized(computed)

    def apply(self, d_computed: Array | None) -> Array:
        assert d_computed is not None
        return sums.update(self._bag, self._rows, self._entries, d_computed)
