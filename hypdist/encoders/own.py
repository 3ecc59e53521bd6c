"""An encoder that the user passes to `train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flax import nnx

from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import Arrays, EncoderInput, Features
from hypdist.data.featurizers import Featurizer
from hypdist.encoders.spec import EncoderSpec, FeaturesSpec

Featurize = Callable[[Sequence[str]], EncoderInput]
"""Maps texts to a pytree of arrays with one row a text."""


class OwnCode(NamedTuple):
    encoder: nnx.Module | None = None
    featurize: Featurize | None = None

    @property
    def kind(self) -> str | None:
        """The name of its spec."""
        return None if self.encoder is None else "own" if self.featurize is None else "own-featurized"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnSpec(FeaturesSpec):
    """It gets hypdist's features of texts and sparse rows, and anything else as it is."""

    adapts = False
    arguments = ("encoder",)

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        return None if corpus.kind == "dense" else super().fit(cache, corpus)

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        if featurizer is None and corpus.kind == "dense":
            return Arrays(corpus.content.values.reshape(len(corpus), -1))
        return super().features(cache, corpus, featurizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnFeaturizedSpec(EncoderSpec):
    """It gets what the user's `featurize` makes of texts."""

    adapts = False
    arguments = ("encoder", "featurize")
