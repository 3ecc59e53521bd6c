"""What the user's encoder is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from hypdist.choices import Json
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.decoding import usual_side
from hypdist.data.features import Arrays, Features
from hypdist.encoders.bag.spec import FeaturesSpec
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.images.pictures import Pictures, suited_size
from hypdist.encoders.spec import EncoderSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnSpec(FeaturesSpec):
    """The user's encoder, without a `featurize` function.

    It is given texts and sparse rows as the bag's features, images as pixels, and anything else as it is.
    """

    adapts = False
    arguments = ("encoder",)

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        if corpus.kind == "image":
            return Pictures(self.image_size or suited_size(usual_side(corpus.content)))
        return None if corpus.kind == "dense" else super().fit(cache, corpus)

    def restore_featurizer(self, stored: dict[str, Json]) -> Featurizer:
        return Pictures(**stored) if "squash" in stored else super().restore_featurizer(stored)

    def features_of_values(self, values: Sequence[Any], featurizer: Featurizer | None) -> Features | None:
        return (
            dataclasses.replace(featurizer.of_values(values), bare=True)
            if isinstance(featurizer, Pictures)
            else None
        )

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        if isinstance(featurizer, Pictures):
            return dataclasses.replace(featurizer.features(corpus), bare=True)
        if featurizer is None and corpus.kind == "dense":
            return Arrays(corpus.content.values.reshape(len(corpus), -1))
        return super().features(cache, corpus, featurizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnFeaturizedSpec(EncoderSpec):
    """The user's encoder, which is given what the user's `featurize` function makes of texts."""

    adapts = False
    arguments = ("encoder", "featurize")
