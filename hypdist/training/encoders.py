"""hypdist's own encoder."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.data.features import Bag, Packed
from hypdist.manifolds.vectors import MIN_NORM, norm
from hypdist.sharding.table import Embedding


class BagEncoder(Embedding):
    """The weighted sum of an example's feature embeddings. Sparse weights are scaled to length 1 first."""

    def __init__(self, num_features: int, dim: int, dropout: float, sharded: bool, *, rngs: nnx.Rngs) -> None:
        axes = jax.sharding.get_abstract_mesh().axis_names if sharded else None
        super().__init__(num_features, dim, rngs=rngs, scale=0.03, row_axis=axes)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, features: Packed | Bag | Array) -> Array:  # type: ignore[override]
        if isinstance(features, Packed):
            ids, weights, count = features.ids, self.dropout(features.weights), len(features.lengths)
            owners = jnp.repeat(jnp.arange(count), features.lengths, total_repeat_length=len(ids))
            rows = weights[:, None] * self.lookup("embedding", ids)
            sums, squares = (jax.ops.segment_sum(part, owners, count) for part in (rows, weights**2))
            return sums * jax.lax.rsqrt(jnp.maximum(squares, MIN_NORM**2))[:, None]
        if isinstance(features, Bag):
            weights, rows = self.dropout(features.weights), self.lookup("embedding", features.ids)
            return jnp.einsum("bw,bwd->bd", weights / norm(weights), rows, precision="highest")
        return jnp.matmul(self.dropout(features), self.embedding[...], precision="highest")
