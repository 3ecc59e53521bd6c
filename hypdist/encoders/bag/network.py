"""The bag's module."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.encoders.bag.batches import Bag, Packed, Totals
from hypdist.encoders.bag.entries import owners_of
from hypdist.encoders.bag.sums import Entries
from hypdist.manifolds.vectors import MIN_NORM, norm
from hypdist.sharding.table import Embedding

OUTPUT_SIZE = 0.13
"""The root mean square of the coordinates of a sum of embeddings, at initialisation.

The ratio of the learning rate to it sets how fast the embeddings turn.
"""


class BagEncoder(Embedding):
    """The weighted sum of an example's feature embeddings. Sparse weights are scaled to length 1 first.

    With a `radius` the sum is brought to that length. That would give the dense rows x and 2x the same
    output, so their sum first has a learned `offset` added, and the two then differ in direction.
    """

    def __init__(
        self,
        num_features: int,
        dim: int,
        dropout: float,
        sharded: bool,
        radius: float | None,
        dense: bool,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        axes = jax.sharding.get_abstract_mesh().axis_names if sharded else None
        super().__init__(num_features, dim, rngs=rngs, scale=0.03, row_axis=axes)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.radius = radius
        if radius and dense:
            self.offset = nnx.Param(
                jax.random.normal(rngs.params(), (dim,)) * OUTPUT_SIZE / min(num_features, dim) ** 0.5
            )

    @property
    def is_sharded(self) -> bool:
        return bool(self.class_axis)

    def sized(self, total: Array) -> Array:
        """The output, for the sum of embeddings."""
        total += self.offset[...] if hasattr(self, "offset") else 0
        return total * (self.radius / norm(total)) if self.radius else total

    def weighted(self, *batches: Packed) -> Entries:
        """The batches' entries after dropout, with each row's weights scaled to length 1.

        The rows are numbered through all the batches, as if those were one.
        """
        starts = itertools.accumulate((len(batch.lengths) for batch in batches), initial=0)
        parts = map(self._weighted, batches, starts)
        return Entries(*map(jnp.concatenate, zip(*parts, strict=True)))

    def _weighted(self, features: Packed, start: int) -> Entries:
        if self.is_sharded:  # Every shard needs every entry, and one gather beats several along the way.
            features = jax.lax.with_sharding_constraint(features, P())
        weights, count = self.dropout(features.weights), len(features.lengths)
        owners = owners_of(jnp.asarray(features.lengths), len(weights))
        squares = jax.ops.segment_sum(weights**2, owners, count)
        return Entries(
            jnp.asarray(features.ids),
            weights * jax.lax.rsqrt(jnp.maximum(squares, MIN_NORM**2))[owners],
            start + owners,
        )

    def __call__(self, features: Packed | Bag | Totals | Array) -> Array:  # type: ignore[override]
        return self.sized(self._sum(features))

    def padded(self, ids: Array, weights: Array) -> Array:
        """The output for a `Bag` outside training, in operations that convert to other runtimes."""
        return self.sized(_weighted_sum(weights, jnp.take(self.embedding[...], ids, axis=0)))

    def _sum(self, features: Packed | Bag | Totals | Array) -> Array:
        if isinstance(features, Totals):
            return jnp.asarray(features.sums)
        if isinstance(features, Packed):
            ids, weights, owners = self.weighted(features)
            rows = weights[:, None] * self.lookup("embedding", ids)
            return jax.ops.segment_sum(rows, owners, len(features.lengths))
        if isinstance(features, Bag):
            return _weighted_sum(self.dropout(features.weights), self.lookup("embedding", features.ids))
        return jnp.matmul(self.dropout(features), self.embedding[...], precision="highest")


def _weighted_sum(weights: Array, rows: Array) -> Array:
    """Of a `Bag`'s embeddings (batch, width, dim)."""
    return jnp.sum((weights / norm(weights))[..., None] * rows, axis=1)
