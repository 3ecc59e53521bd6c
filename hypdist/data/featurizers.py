"""Fitting, storing and applying either kind of featurizer: a `Vocabulary` or `Columns`."""

from __future__ import annotations

import hashlib

import numpy as np

from hypdist.choices import Json
from hypdist.data.cache import Append, Cache, Offsets
from hypdist.data.columns import Columns
from hypdist.data.corpus import Corpus
from hypdist.data.features import Arrays, Bags, Features
from hypdist.data.ragged import Ragged
from hypdist.data.vocabulary import Vocabulary

Featurizer = Vocabulary | Columns


def stored(featurizer: Featurizer) -> dict[str, Json]:
    return {name: getattr(featurizer, name) for name in featurizer.__dataclass_fields__}


def restored(fields: dict[str, Json]) -> Featurizer:
    return Vocabulary(**fields) if "idf" in fields else Columns(**fields)


def fit(
    cache: Cache, corpus: Corpus, ngrams: int, char_ngrams: int, max_features: int, opening_words: int = 0
) -> Featurizer:
    def build(_: Append) -> dict[str, Json]:
        if corpus.kind == "text":
            return stored(Vocabulary.fit(cache, corpus, ngrams, char_ngrams, max_features, opening_words))
        return stored(Columns.fit(corpus, max_features))

    key = ["featurizer", corpus.key, ngrams, char_ngrams, max_features, opening_words]
    return restored(cache.get(key, corpus.digest, build)[1])


def features_of(cache: Cache, corpus: Corpus, featurizer: Featurizer, packed: bool) -> Features:
    """Those of a corpus that is in the cache go there too."""

    def build(append: Append) -> None:
        starts = Offsets()
        for weights, ids in featurizer.encode_cached(cache, corpus):
            append(weights=weights.values, starts=starts(weights.starts), ids=ids)

    ids: np.ndarray
    if corpus.key is None:
        weights, ids = featurizer.encode(corpus)
    else:
        fields = stored(featurizer)
        # Without the terms, so that new rows replace the features of the old ones.
        key = ["features", corpus.key, {k: v for k, v in fields.items() if not isinstance(v, list)}]
        arrays, _ = cache.get(key, [corpus.digest, _digest(fields)], build)
        weights, ids = Ragged(arrays["weights"], arrays["starts"]), arrays["ids"]
    return (
        Arrays(weights.values.reshape(len(corpus), -1)) if featurizer.centred else Bags(weights, ids, packed)
    )


def _digest(fields: dict[str, Json]) -> str:
    """Of its lists, which are too long to go through JSON each time."""
    total = hashlib.sha256()
    for values in fields.values():
        if isinstance(values, list) and values:
            total.update("\0".join(values).encode() if isinstance(values[0], str) else np.array(values).data)
    return total.hexdigest()
