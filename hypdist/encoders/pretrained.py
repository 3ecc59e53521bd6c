"""A pretrained transformer, with a projection to the head's dim."""

from __future__ import annotations

import dataclasses
import zlib

import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, Features
from hypdist.data.featurizers import Featurizer
from hypdist.data.tokens import Tokenizer, Tokens
from hypdist.encoders import hub
from hypdist.encoders.spec import EncoderSpec, Site
from hypdist.encoders.transformer import Shape, Transformer
from hypdist.errors import UsageError
from hypdist.manifolds.vectors import norm
from hypdist.sharding import peers, weights
from hypdist.sharding.gathering import from_host


class PretrainedEncoder(nnx.Module):
    """Its output has length 1."""

    def __init__(self, shape: Shape, dim: int, rngs: nnx.Rngs) -> None:
        self.body = Transformer(shape, rngs)
        self.projection = nnx.Linear(shape.width, dim, rngs=rngs)
        weights.annotate(self)

    def __call__(self, tokens: Tokens) -> Array:
        return self.projected(self.body(tokens))

    def projected(self, pooled: Array) -> Array:
        h = weights.whole(self.projection)(pooled / norm(pooled))
        return h / norm(h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedSpec(EncoderSpec):
    source: str
    """A Hugging Face name or a folder. Only the start of a new run reads it."""
    max_tokens: int | None = None

    inherited = ("max_tokens",)

    def fit(self, cache: Cache, corpus: Corpus) -> Tokenizer:
        return hub.describe(self.source).limited(self.max_tokens)

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Tokenizer)
        return featurizer.features(cache, corpus)

    def build(self, site: Site, rngs: nnx.Rngs) -> PretrainedEncoder:
        assert isinstance(site.featurizer, Tokenizer)
        return PretrainedEncoder(Shape(**site.featurizer.network), site.dim, rngs)

    def body(self, encoder: PretrainedEncoder) -> nnx.Module:  # type: ignore[override]
        return encoder.body

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        return body(features, dtype=self.activations, remat=self.remat, parts=parts)

    def finish(self, encoder: PretrainedEncoder, encoded: Array) -> Array:  # type: ignore[override]
        return encoder.projected(encoded)


def load_weights(body: Transformer, source: str, shape: Shape) -> None:
    """Each device takes its own slice of each."""
    parameters = {".".join(map(str, path)): one for path, one in nnx.to_flat_state(nnx.state(body))}
    checksum = 0
    for name, array in hub.weights(source, shape):
        checksum = zlib.crc32(array.tobytes(), checksum) if peers.count() > 1 else 0
        old = parameters[name][...]
        if array.shape != old.shape or not np.isfinite(array).all():
            raise UsageError(
                f"{source}: {name} must be finite and of shape {old.shape}, as its config.json says"
            )
        parameters[name].set_value(from_host(array, old.sharding))
    peers.agree({f"the checksum of {source}": checksum})
