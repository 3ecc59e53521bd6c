"""The default encoder: a weighted sum of feature embeddings."""

from __future__ import annotations

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data import featurizers
from hypdist.data.cache import Cache
from hypdist.data.columns import Columns
from hypdist.data.corpus import Corpus
from hypdist.data.features import Bag, EncoderInput, Features, Packed, Totals
from hypdist.data.featurizers import Featurizer
from hypdist.data.vocabulary import Vocabulary
from hypdist.encoders.entries import owners_of
from hypdist.encoders.spec import FeaturesSpec, Site
from hypdist.encoders.sums import Entries
from hypdist.manifolds.vectors import MIN_NORM, norm
from hypdist.parts import Statistics, Values
from hypdist.sharding.table import Embedding

_DENSE_ENTRIES = 2**21
"""A larger table is sharded, and only a batch's rows of it are updated."""

OUTPUT_SIZE = 0.13
"""Of each number of a sum at the start. Against it, the rate sets how fast the embeddings turn."""


class BagEncoder(Embedding):
    """The weighted sum of an example's feature embeddings. Sparse weights are scaled to length 1 first.

    With a `radius` the sum is brought to that length. Dense rows then have an `offset` too, which turns their
    magnitude into an angle.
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

    def sized(self, total: Array) -> Array:
        """The output, for the sum of embeddings."""
        total += self.offset[...] if hasattr(self, "offset") else 0
        return total * (self.radius / norm(total)) if self.radius else total

    def weighted(self, *batches: Packed) -> Entries:
        """After dropout, and with each row scaled to length 1. The rows of several batches follow on."""
        starts = itertools.accumulate((len(batch.lengths) for batch in batches), initial=0)
        parts = map(self._weighted, batches, starts)
        return Entries(*map(jnp.concatenate, zip(*parts, strict=True)))

    def _weighted(self, features: Packed, start: int) -> Entries:
        if self.class_axis:  # Every shard needs every entry, and one gather beats several along the way.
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

    def _sum(self, features: Packed | Bag | Totals | Array) -> Array:
        if isinstance(features, Totals):
            return jnp.asarray(features.sums)
        if isinstance(features, Packed):
            ids, weights, owners = self.weighted(features)
            rows = weights[:, None] * self.lookup("embedding", ids)
            return jax.ops.segment_sum(rows, owners, len(features.lengths))
        if isinstance(features, Bag):
            weights, rows = self.dropout(features.weights), self.lookup("embedding", features.ids)
            return jnp.einsum("bw,bwd->bd", weights / norm(weights), rows, precision="highest")
        return jnp.matmul(self.dropout(features), self.embedding[...], precision="highest")


def sharded_bag(encoder: nnx.Module) -> BagEncoder | None:
    """The encoder, if it is one whose rows go through `hypdist.encoders.sums`."""
    return encoder if isinstance(encoder, BagEncoder) and encoder.class_axis else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class BagSpec(FeaturesSpec):
    feature_dropout: float = 0.1
    padded: bool = False
    """Whether a batch's bags are padded to one width, which gives other dropout masks and dense updates."""
    radius: float | None = None
    """The length of its output, unless that is free. No option sets it."""

    shallow = True

    def defaults(self, data: Statistics) -> Values:
        dropout = 0.0 if data.kind == "dense" else 0.3 if data.small else 0.2
        return super().defaults(data) | {"feature_dropout": dropout}

    def unused(self, data: Statistics) -> dict[str, str]:
        return super().unused(data) | dict.fromkeys(("activations", "remat"), "a bag has no layers")

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        return body(features)

    def reordered(self, site: Site) -> Featurizer | None:
        # Each device holds a range of a sharded table's rows, and a step waits for the busiest device.
        if isinstance(site.featurizer, Vocabulary) and self._is_sharded(site):
            return site.featurizer.shuffled()
        return site.featurizer

    def refits(self, earlier: Featurizer) -> bool:
        return not earlier.centred  # The weights of dense features suit one standardisation.

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Vocabulary | Columns)
        return featurizers.features_of(cache, corpus, featurizer, packed=not self.padded)

    def build(self, site: Site, rngs: nnx.Rngs) -> BagEncoder:
        assert isinstance(site.featurizer, Vocabulary | Columns)
        count, sharded = len(site.featurizer.terms), self._is_sharded(site)
        return BagEncoder(
            count, site.dim, self.feature_dropout, sharded, self.radius, site.featurizer.centred, rngs=rngs
        )

    def _is_sharded(self, site: Site) -> bool:
        assert isinstance(site.featurizer, Vocabulary | Columns)
        packed = not (self.padded or site.featurizer.centred)
        return packed and (len(site.featurizer.terms) * site.dim > _DENSE_ENTRIES or site.sampled)
