"""The bag's settings and defaults, and those of any encoder that takes its features."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from flax import nnx
from jax import Array

from hypdist.choices import Json
from hypdist.data.cache import Cache
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus
from hypdist.data.features import Arrays, EncoderInput, Features, powers_of_two
from hypdist.data.ragged import Ragged
from hypdist.encoders import schedules
from hypdist.encoders.bag import featurizers, sums, updates
from hypdist.encoders.bag.batches import NARROWEST_BAG, Bags, Packed, Summed
from hypdist.encoders.bag.columns import Columns
from hypdist.encoders.bag.network import BagEncoder
from hypdist.encoders.bag.vocabulary import Vocabulary
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.schedules import Situation
from hypdist.encoders.spec import EncoderSpec, Featurized, Fitted, Matrix, Site
from hypdist.encoders.updates import EncoderUpdate
from hypdist.errors import UsageError
from hypdist.parts import MAX_FEATURES, Statistics, Values
from hypdist.sharding.copying import copy_rows

_MOST_REPLICATED = 2**21
"""The most numbers in a replicated table. A larger one is sharded, and only a batch's rows are updated."""
_WIDEST_WARMED = 1024
"""The widest padded `Bag` that a server warms up for. The user's network may have no room for any width."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeaturesSpec(EncoderSpec):
    """For an encoder of the bag's features: a `Bag` of ids and weights, or else dense vectors."""

    ngrams: int = 1
    char_ngrams: int = 0
    opening_words: int = 0
    max_features: int = MAX_FEATURES

    inherited = ("ngrams", "char_ngrams", "opening_words")

    def defaults(self, data: Statistics) -> Values:
        return {
            "ngrams": 2,
            "char_ngrams": 4 if data.row_size < 200 else 0,
            "max_features": 1_000_000 if data.rows >= 200_000 else MAX_FEATURES,
        }

    def unused(self, data: Statistics) -> dict[str, str]:
        reasons = super().unused(data)
        if data.kind != "text":
            reasons |= dict.fromkeys(self.inherited, "the rows are not texts")
        if data.kind in ("dense", "image", None):
            reasons["max_features"] = "all of a dense row's features are kept"
        return reasons

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        if corpus.kind == "image":
            raise UsageError(f"{corpus.source} holds images; give --encoder resnet, or a pretrained model")
        return featurizers.fit(
            cache, corpus, self.ngrams, self.char_ngrams, self.max_features, self.opening_words
        )

    def restore_featurizer(self, stored: dict[str, Json]) -> Featurizer:
        return featurizers.restored(stored)

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        if corpus.kind == "image" or not isinstance(featurizer, Vocabulary | Columns):
            return super().features(cache, corpus, featurizer)
        return featurizers.features_of(cache, corpus, featurizer, packed=False)

    def of_every_shape(self, featurizer: Featurizer | None, rows: int) -> Iterator[tuple[int, Features]]:
        if not isinstance(featurizer, Vocabulary | Columns) or featurizer.takes == "dense":
            return
        for width in powers_of_two(NARROWEST_BAG, min(len(featurizer.terms), _WIDEST_WARMED)):
            for count in (1, rows):
                weights = Ragged.from_lengths(np.ones(count * width), [width] * count).normalized()
                yield count, Bags(weights, np.zeros(count * width, np.int32), packed=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BagSpec(FeaturesSpec):
    feature_dropout: float = 0.1
    class_terms: int = 0
    padded: bool = False
    """Whether a batch is a padded `Bag` and not `Packed`. Only runs stored in an older format have it set.

    It gives other dropout masks, and updates of the whole table.
    """
    radius: float | None = None
    """The length that the output is scaled to, or None to leave it unscaled. No option sets it."""

    cheap = True
    fits_to = "features"

    def defaults(self, data: Statistics) -> Values:
        return super().defaults(data) | {"feature_dropout": 0.0 if data.kind == "dense" else 0.2}

    def unused(self, data: Statistics) -> dict[str, str]:
        reasons = super().unused(data) | dict.fromkeys(("activations", "remat"), "a bag has no layers")
        return reasons | ({"class_terms": "the features are dense"} if data.kind == "dense" else {})

    def training_defaults(self, situation: Situation) -> Values:
        radius = _suited_radius(situation)
        return super().training_defaults(situation) | {
            "logit_scale": schedules.logit_scale(situation, radius),
            "class_terms": _suited_class_terms(situation.data.classes, situation.head.dim),
            # Up to dim 3 the output is not scaled, as directions alone cannot tell the classes apart. The
            # logit scale then suits a typical length.
            "radius": radius if situation.head.dim > 3 else None,
        }

    def planned_featurizer(self, features: int) -> Featurizer:
        return Columns(range(features), [], None, None)

    def reordered(self, site: Site) -> Featurizer | None:
        # Each device holds a range of a sharded table's rows, and a step waits for the busiest device.
        if isinstance(site.featurizer, Vocabulary) and self._is_sharded(site):
            return site.featurizer.shuffled()
        return site.featurizer

    def refits(self, earlier: Featurizer) -> bool:
        return earlier.takes != "dense"  # The weights of dense features suit one standardisation.

    def extended(self, cache: Cache, corpus: Corpus, earlier: Featurizer) -> Featurizer:
        if isinstance(earlier, Columns) and corpus.kind == "sparse":
            return earlier.extended(Columns.fit(corpus, self.max_features, stays_sparse=True))
        if isinstance(earlier, Vocabulary) and isinstance(fitted := self.fit(cache, corpus), Vocabulary):
            return earlier.extended(fitted)
        raise UsageError("the run of --init-from was trained on another kind of features")

    def added_rows(self, featurizer: Featurizer | None) -> dict[str, list[int]]:
        assert isinstance(featurizer, Vocabulary | Columns)
        return {"embedding": featurizer.added or []} if featurizer.takes != "dense" else {}

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        assert isinstance(featurizer, Vocabulary | Columns)
        return featurizers.features_of(cache, corpus, featurizer, packed=not self.padded)

    def build(self, site: Site, rngs: nnx.Rngs) -> BagEncoder:
        assert isinstance(site.featurizer, Vocabulary | Columns)
        count, dense = len(site.featurizer.terms), site.featurizer.takes == "dense"
        return BagEncoder(
            count, site.dim, self.feature_dropout, self._is_sharded(site), self.radius, dense, rngs=rngs
        )

    def class_terms_shape(self, featurizer: Featurizer | None) -> tuple[int, int] | None:
        assert isinstance(featurizer, Vocabulary | Columns)
        has_terms = self.class_terms and featurizer.takes != "dense"
        return (len(featurizer.terms), self.class_terms) if has_terms else None

    def _is_sharded(self, site: Site) -> bool:
        assert isinstance(site.featurizer, Vocabulary | Columns)
        if self.padded or site.featurizer.takes == "dense":
            return False
        return site.sampled or len(site.featurizer.terms) * site.dim > _MOST_REPLICATED

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        return body(features)

    def fit_weights(self, encoder: nnx.Module, features: Features, members: Matrix, fresh: bool) -> Fitted:
        from hypdist.encoders.bag import first_weights  # It needs SciPy, which predicting does without.

        assert isinstance(encoder, BagEncoder) and isinstance(features, Bags | Arrays)
        return Fitted(first_weights.fit(encoder, features, members, fresh), self.radius or 1.0)

    def take_over(self, earlier: Featurized, new: Featurized) -> str:
        if hasattr(new.encoder, "offset"):
            new.encoder.offset.set_value(earlier.encoder.offset[...].copy())
        sources = Classes(earlier.featurizer.terms).ids(new.featurizer.terms)
        return f"features: {copy_rows(earlier.encoder, new.encoder, sources)}"

    def update(self, encoder: nnx.Module, in_place: bool) -> type[EncoderUpdate]:
        assert isinstance(encoder, BagEncoder)
        if self.freeze_encoder or not encoder.is_sharded:
            return EncoderUpdate
        return updates.RowsInPlace if in_place else updates.TouchedRows

    def infer(self, body: nnx.Module, features: EncoderInput) -> Array:
        assert isinstance(body, BagEncoder)
        if body.is_sharded and isinstance(features, Packed):
            return body.sized(sums.sums(body, body.weighted(features), len(features.lengths)))
        return body(features)

    def on_host(self, encoder: nnx.Module) -> Callable[[Features], Features]:
        assert isinstance(encoder, BagEncoder)
        if jax.process_count() > 1:  # No host has all the embeddings.
            return super().on_host(encoder)
        embeddings = np.asarray(encoder.embedding[...])
        return lambda features: Summed(features, embeddings) if isinstance(features, Bags) else features

    def output_length(self) -> float | None:
        return self.radius

    def directions_on_host(self, encoder: nnx.Module) -> Callable[[Features, np.ndarray], np.ndarray] | None:
        assert isinstance(encoder, BagEncoder)
        if not encoder.radius:
            return None
        embeddings = np.asarray(encoder.embedding[...])
        offset = np.asarray(encoder.offset[...]) if hasattr(encoder, "offset") else 0

        def directions(features: Features, rows: np.ndarray) -> np.ndarray:
            if isinstance(features, Bags):
                return features.weights.sums(features.ids, embeddings, rows)
            assert isinstance(features, Arrays)
            return features.tree[rows] @ embeddings + offset

        return directions

    def of_every_shape(self, featurizer: Featurizer | None, rows: int) -> Iterator[tuple[int, Features]]:
        return iter(())  # The host sums each row's embeddings, so no program sees its length.

    def portable_output(self, encoder: nnx.Module, given: Mapping[str, Array]) -> Array:
        assert isinstance(encoder, BagEncoder)
        return (
            encoder(given["features"])
            if "features" in given
            else encoder.padded(given["ids"], given["values"])
        )

    def has_shortcut(self, featurizer: Featurizer | None) -> bool:
        return isinstance(featurizer, Vocabulary) and bool(self.radius)


def _suited_class_terms(classes: int, dim: int) -> int:
    """A table of 4 MiB; or for many classes, as many terms as the head has dimensions, up to 128.

    Few classes tend to be large ones, with many telling features. Above a million, memory is scarce.
    """
    return 0 if classes > 10**6 else int(np.clip(2**19 // max(classes, 1), min(dim, 128), 1024))


def _suited_radius(situation: Situation) -> float:
    """The length to scale the encoder's output to.

    Many classes in few dimensions get a larger one, as hyperbolic space has more room far from the origin.
    If the logit scale is given, it is instead the radius at which that scale gives `schedules.logit_gap`.
    """
    data, head = situation.data, situation.head
    # The cosine head's gap is the same at any radius, so there is none to solve for.
    if situation.logit_scale is None or head.logit_gap(1) == head.logit_gap(2):
        crowding = math.log(max(data.classes, 20)) / head.dim
        return schedules.to_two_digits(min(3, 2 * crowding**0.5) * head.unit_length)
    radii = np.geomspace(0.05, 6, 100) * head.unit_length
    gaps = [head.logit_gap(radius) for radius in radii]
    return schedules.to_two_digits(
        np.interp(schedules.logit_gap(situation) / situation.logit_scale, gaps, radii).item()
    )
