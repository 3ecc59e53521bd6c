"""The residual network's settings and defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from flax import nnx
from jax import Array

from hypdist.choices import Json
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import Features
from hypdist.encoders import schedules
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.images.pictures import Pictures, Pixels, suited_size
from hypdist.encoders.images.resnet import ResNet
from hypdist.encoders.schedules import Situation
from hypdist.encoders.spec import EncoderSpec, Site
from hypdist.errors import UsageError
from hypdist.parts import Statistics, Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetSpec(EncoderSpec):
    inherited = ("image_size",)
    usual_rows = "image"

    def defaults(self, data: Statistics) -> Values:
        return {"image_size": suited_size(data.row_size)}

    def training_defaults(self, situation: Situation) -> Values:
        batch_sizes = {1000: 32, 10_000: 128, 200_000: 128, 10**6: 512}
        return super().training_defaults(situation) | {
            "batch_size": schedules.batch_between(situation.data.rows, batch_sizes),
            "learning_rate": situation.rate(0.1 / situation.head.dim**0.5),
            "encoder_rate": situation.rate(3e-3),
            "margin": 0.3,
        }

    def default_steps(self, rows: int, dim: int, batch: int) -> int:
        return schedules.steps_between(rows, batch, epochs={1000: 30, 10_000: 12, 100_000: 6})

    def default_warmup(self, steps: int) -> int:
        return steps // 20

    def fit(self, cache: Cache, corpus: Corpus) -> Pictures:
        if corpus.kind != "image":
            raise UsageError(f"{corpus.source} holds {corpus.kind} rows, and the encoder resnet takes images")
        return self.planned_featurizer(0)

    def planned_featurizer(self, features: int) -> Pictures:
        assert self.image_size is not None
        return Pictures(self.image_size)

    def restore_featurizer(self, stored: dict[str, Json]) -> Pictures:
        return Pictures(**stored)

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Pictures)
        return featurizer.features(corpus)

    def build(self, site: Site, rngs: nnx.Rngs) -> ResNet:
        assert isinstance(site.featurizer, Pictures)
        return ResNet(site.featurizer.size, site.dim, rngs)

    def output_length(self) -> float | None:
        return 1.0

    def portable_output(self, encoder: nnx.Module, given: Mapping[str, Array]) -> Array:
        return encoder(Pixels.unpadded(given["pixels"]))
