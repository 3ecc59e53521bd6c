"""Fitting and applying the bag's two featurizers, through the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from hypdist.choices import Json
from hypdist.data.cache import Append, Cache, Piece
from hypdist.data.corpus import Corpus
from hypdist.data.features import Arrays, Features
from hypdist.data.ragged import Offsets, Ragged
from hypdist.encoders.bag.batches import Bags
from hypdist.encoders.bag.columns import Columns
from hypdist.encoders.bag.vocabulary import Vocabulary
from hypdist.encoders.featurizer import Featurizer


def restored(fields: dict[str, Json]) -> Vocabulary | Columns:
    return Vocabulary(**fields) if "idf" in fields else Columns(**fields)


def fit(
    cache: Cache, corpus: Corpus, ngrams: int, char_ngrams: int, max_features: int, opening_words: int = 0
) -> Featurizer:
    """A `Vocabulary` for texts or `Columns` for numbers, fitted to the corpus or found in the cache."""

    def fitted() -> Iterator[Piece]:
        # Every process takes part in finding the terms. All get the same, so only the first hands them in.
        if corpus.kind == "text":
            found: Featurizer = Vocabulary.fit(
                cache, corpus, ngrams, char_ngrams, max_features, opening_words
            )
        else:
            found = Columns.fit(corpus, max_features)
        if cache.has_turn(0):
            yield Piece(0, {}, found.stored())

    key = ["featurizer", corpus.key, ngrams, char_ngrams, max_features, opening_words]
    stamp = [corpus.digest, corpus.declared, corpus.beside and corpus.beside.digest]
    return restored(cache.get(key, stamp, lambda _, pieces: next(iter(pieces)).facts, fitted())[1])


def features_of(cache: Cache, corpus: Corpus, featurizer: Vocabulary | Columns, packed: bool) -> Features:
    """The features of a corpus's rows. If the corpus is in the cache, they are cached too."""

    def pieces() -> Iterator[Piece]:
        for turn, (weights, ids) in enumerate(featurizer.encode_cached(cache, corpus)):
            yield Piece(turn, {"weights": weights.values, "starts": weights.starts, "ids": ids})

    def build(append: Append, pieces: Iterable[Piece]) -> None:
        starts = Offsets()
        for _, arrays, _ in pieces:
            append(**arrays | {"starts": starts(arrays["starts"])})

    ids: np.ndarray
    if corpus.key is None:
        weights, ids = featurizer.encode(corpus)
    else:
        fields = featurizer.stored()
        # The lists, such as the terms, go in the stamp and not in the key. When a file changes, its new
        # features then replace the old entry, and are not stored beside it.
        key = ["features", corpus.key, {k: v for k, v in fields.items() if not isinstance(v, list)}]
        arrays, _ = cache.get(key, [corpus.digest, corpus.declared, _digest(fields)], build, pieces())
        weights, ids = Ragged(arrays["weights"], arrays["starts"]), arrays["ids"]
    return (
        Arrays(weights.values.reshape(len(corpus), -1))
        if featurizer.takes == "dense"
        else Bags(weights, ids, packed)
    )


def _digest(fields: dict[str, Json]) -> str:
    """A hash of a featurizer's lists, which are too long to go through JSON each time."""
    total = hashlib.sha256()
    for values in fields.values():
        if isinstance(values, list) and values:
            total.update(
                "\0".join(values).encode() if isinstance(values[0], str) else np.array(values).tobytes()
            )
    return total.hexdigest()
