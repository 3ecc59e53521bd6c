"""A pretrained encoder's settings and defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from flax import nnx
from jax import Array

from hypdist.choices import Json
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, Features, Outputs
from hypdist.encoders import schedules
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.images.pictures import Pictures, Pixels
from hypdist.encoders.pretrained import models
from hypdist.encoders.pretrained.network import PretrainedEncoder, fit_projection
from hypdist.encoders.pretrained.tokens import Tokenizer
from hypdist.encoders.schedules import Situation
from hypdist.encoders.spec import EncoderSpec, Fitted, Matrix, Site
from hypdist.parts import Statistics, Values

_TUNED_WIDTH = 384
"""The width of the model that the encoder's learning rate was tuned on. A narrower one gets the same rate."""
_SERVED_TOKENS = 4096
"""The most tokens in a server's batch of several texts. It bounds the memory that requests can take."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedSpec(EncoderSpec):
    source: str
    """A Hugging Face name, perhaps with @revision, or a folder. Only the start of a new run reads it."""
    max_tokens: int | None = None

    inherited = ("max_tokens", "image_size")
    fits_to = "outputs"

    def unused(self, data: Statistics) -> dict[str, str]:
        return super().unused(data) | ({"max_tokens": "the rows are images"} if data.kind == "image" else {})

    def training_defaults(self, situation: Situation) -> Values:
        """For outputs of length 1, and class rows that start at their examples' mean direction."""
        batch_sizes = {1000: 32, 10_000: 64, 100_000: 128, 10**6: 512}
        width = max(situation.data.width or _TUNED_WIDTH, _TUNED_WIDTH)
        return super().training_defaults(situation) | {
            "batch_size": schedules.batch_between(situation.data.rows, batch_sizes),
            "learning_rate": situation.rate(0.04 / situation.head.dim**0.5),
            "encoder_rate": situation.rate(4e-4 * (_TUNED_WIDTH / width) ** 2),
        }

    def default_steps(self, rows: int, dim: int, batch: int) -> int:
        return schedules.steps_between(rows, batch, epochs={100: 10, 1000: 6, 10_000: 4, 40_000: 3})

    def default_warmup(self, steps: int) -> int:
        return steps // 20

    def given_featurizer(self) -> Featurizer:
        return models.describe(self.source)

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer:
        return self.adjusted(self.given_featurizer())

    def planned_featurizer(self, features: int) -> Featurizer:
        return self.adjusted(self.given_featurizer())

    def restore_featurizer(self, stored: dict[str, Json]) -> Featurizer:
        return Tokenizer(**stored) if "definition" in stored else Pictures(**stored)

    def adjusted(self, earlier: Featurizer) -> Featurizer:
        assert isinstance(earlier, Tokenizer | Pictures)
        return (
            earlier.limited(self.max_tokens)
            if isinstance(earlier, Tokenizer)
            else earlier.sized(self.image_size)
        )

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Tokenizer | Pictures)
        return (
            featurizer.features(cache, corpus)
            if isinstance(featurizer, Tokenizer)
            else featurizer.features(corpus)
        )

    def build(self, site: Site, rngs: nnx.Rngs) -> PretrainedEncoder:
        assert isinstance(site.featurizer, Tokenizer | Pictures)
        return PretrainedEncoder(site.featurizer, site.dim, rngs)

    def body(self, encoder: PretrainedEncoder) -> nnx.Module:  # type: ignore[override]
        return encoder.body

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        return body(features, dtype=self.activations, remat=self.remat, parts=parts)

    def finish(self, encoder: PretrainedEncoder, encoded: Array) -> Array:  # type: ignore[override]
        return encoder.projected(encoded)

    def load_weights(self, encoder: nnx.Module, featurizer: Featurizer | None) -> None:
        assert isinstance(encoder, PretrainedEncoder) and isinstance(featurizer, Tokenizer | Pictures)
        models.load_weights(encoder.body, self.source, featurizer)

    def fit_weights(self, encoder: nnx.Module, features: Features, members: Matrix, fresh: bool) -> Fitted:
        assert isinstance(encoder, PretrainedEncoder) and isinstance(features, Outputs)
        return Fitted(fit_projection(encoder, features, fresh), radius=1.0)

    def output_length(self) -> float | None:
        return 1.0

    def serving_batch_size(self, featurizer: Featurizer | None) -> int:
        rows = super().serving_batch_size(featurizer)
        if isinstance(featurizer, Tokenizer):
            return max(1, min(rows, _SERVED_TOKENS // featurizer.limit))
        return rows

    def of_every_shape(self, featurizer: Featurizer | None, rows: int) -> Iterator[tuple[int, Features]]:
        if isinstance(featurizer, Tokenizer):
            yield from ((len(one.texts), one) for one in featurizer.of_every_shape(rows))

    def portable_output(self, encoder: nnx.Module, given: Mapping[str, Array]) -> Array:
        assert isinstance(encoder, PretrainedEncoder)
        if "pixels" in given:
            return encoder(Pixels.unpadded(given["pixels"]))
        return encoder.projected(encoder.body.padded(given["ids"], given["mask"] != 0))  # type: ignore[union-attr]
