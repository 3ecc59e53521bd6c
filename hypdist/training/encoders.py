"""hypdist's own encoder."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.features import Bag, Packed
from hypdist.manifolds.vectors import MIN_NORM, norm
from hypdist.sharding.table import Embedding
from hypdist.training.bags import Entries


class BagEncoder(Embedding):
    """The weighted sum of an example's feature embeddings. Sparse weights are scaled to length 1 first."""

    def __init__(self, num_features: int, dim: int, dropout: float, sharded: bool, *, rngs: nnx.Rngs) -> None:
        axes = jax.sharding.get_abstract_mesh().axis_names if sharded else None
        super().__init__(num_features, dim, rngs=rngs, scale=0.03, row_axis=axes)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def weighted(self, features: Packed) -> Entries:
        """After dropout, and with each row scaled to length 1."""
        if self.class_axis:  # Every shard needs every entry, and one gather beats several along the way.
            features = jax.lax.with_sharding_constraint(features, P())
        weights, count = self.dropout(features.weights), len(features.lengths)
        owners = jnp.repeat(jnp.arange(count), features.lengths, total_repeat_length=len(weights))
        squares = jax.ops.segment_sum(weights**2, owners, count)
        return Entries(
            features.ids, weights * jax.lax.rsqrt(jnp.maximum(squares, MIN_NORM**2))[owners], owners
        )

    def __call__(self, features: Packed | Bag | Array) -> Array:  # type: ignore[override]
        if isinstance(features, Packed):
            ids, weights, owners = self.weighted(features)
            rows = weights[:, None] * self.lookup("embedding", ids)
            return jax.ops.segment_sum(rows, owners, len(features.lengths))
        if isinstance(features, Bag):
            weights, rows = self.dropout(features.weights), self.lookup("embedding", features.ids)
            return jnp.einsum("bw,bwd->bd", weights / norm(weights), rows, precision="highest")
        return jnp.matmul(self.dropout(features), self.embedding[...], precision="highest")
