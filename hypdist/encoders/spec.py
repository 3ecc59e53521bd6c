"""What the trainer needs to know of a kind of encoder."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, NamedTuple

from flax import nnx
from jax import Array

from hypdist.choices import Activations, Augmentation
from hypdist.data import featurizers
from hypdist.data.cache import Cache
from hypdist.data.columns import Columns
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, Features
from hypdist.data.featurizers import Featurizer
from hypdist.data.vocabulary import Vocabulary
from hypdist.encoders import running
from hypdist.errors import UsageError
from hypdist.parts import Part, Statistics, Values


class Site(NamedTuple):
    """What an encoder is built for."""

    dim: int
    """The width of its output."""
    featurizer: Featurizer | None
    sampled: bool
    """Whether a step touches only a few of the head's rows, so that a dense update would dominate it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSpec(Part):
    freeze_encoder: bool = False
    activations: Activations = "float32"
    remat: bool = False
    image_size: int | None = None
    augment: Augmentation = "warp"

    adapts: ClassVar[bool] = True
    """Whether a run's open settings follow the data. Otherwise they keep the values that `Config` shows."""
    arguments: ClassVar[tuple[str, ...]] = ()
    """What the user must pass to `train` and `load`, as a run folder holds no code."""
    shallow: ClassVar[bool] = False
    """Whether a step can afford to encode so many class texts that none is long out of date."""

    def unused(self, data: Statistics) -> dict[str, str]:
        if data.kind != "image":
            return dict.fromkeys(("image_size", "augment"), "the rows are not images")
        return {"augment": "a frozen encoder sees each image once"} if self.freeze_encoder else {}

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        """What it learns of the training rows before any step. The run folder keeps it."""
        return None

    def reordered(self, site: Site) -> Featurizer | None:
        """The featurizer that `fit` just gave, with its features in the order that suits the module."""
        return site.featurizer

    def adjusted(self, earlier: Featurizer) -> Featurizer:
        """That of the run that it starts from, under its own settings."""
        return earlier

    def refits(self, earlier: Featurizer) -> bool:
        """Whether a run that starts from another gets new features, with weights matched to them by name."""
        return False

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        """The module's input for these rows."""
        raise UsageError(f"{corpus.source} holds {corpus.kind} rows, which this run's encoder does not take")

    def build(self, site: Site, rngs: nnx.Rngs) -> nnx.Module:
        """A module from a batch of features to (batch, dim). A parameter is sharded as it is annotated."""
        raise NotImplementedError

    def body(self, encoder: nnx.Module) -> nnx.Module:
        """The part that is frozen, or has the encoder's own rate. `finish` runs the rest."""
        return encoder

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        """The body's output. In several `parts`, the activations of only one exist at a time."""
        return running.run(body, features, self.activations, self.remat, parts)

    def finish(self, encoder: nnx.Module, encoded: Array) -> Array:
        return encoded


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeaturesSpec(EncoderSpec):
    """For an encoder of hypdist's features: a `Bag` of ids and weights, or else dense vectors."""

    ngrams: int = 1
    char_ngrams: int = 0
    opening_words: int = 0
    max_features: int = 200_000

    inherited = ("ngrams", "char_ngrams", "opening_words")

    def defaults(self, data: Statistics) -> Values:
        return {
            "ngrams": 2,
            "char_ngrams": 4 if data.row_size < 200 else 0,
            "max_features": 1_000_000 if data.rows >= 200_000 else 200_000,
        }

    def unused(self, data: Statistics) -> dict[str, str]:
        reasons = super().unused(data)
        reasons |= {} if data.kind == "text" else dict.fromkeys(self.inherited, "the rows are not texts")
        if data.kind in ("dense", "image", None):
            reasons["max_features"] = "all of a dense row's features are kept"
        return reasons

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        if corpus.kind == "image":
            raise UsageError(f"{corpus.source} holds images; give --encoder resnet, or a pretrained model")
        return featurizers.fit(
            cache, corpus, self.ngrams, self.char_ngrams, self.max_features, self.opening_words
        )

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        if corpus.kind == "image" or not isinstance(featurizer, Vocabulary | Columns):
            return super().features(cache, corpus, featurizer)
        return featurizers.features_of(cache, corpus, featurizer, packed=False)
