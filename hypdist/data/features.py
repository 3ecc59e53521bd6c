"""Texts as weighted bags of word n-grams."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from hypdist.errors import UsageError


class Bag(NamedTuple):
    """A batch of texts. Each row's weights have length 1, or are all 0; padding has weight 0."""

    ids: Any  # (batch, width) int32
    weights: Any  # (batch, width) float32


@dataclasses.dataclass(frozen=True)
class Bags:
    """A data set's bags, held sparse."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __getitem__(self, rows: np.ndarray) -> Bag:
        """These rows, padded to a power of two so that few shapes are ever compiled."""
        chosen = self.matrix[rows]
        lengths = np.diff(chosen.indptr)
        width = 1 << (max(int(lengths.max()), 32) - 1).bit_length()
        filled = np.arange(width) < lengths[:, None]
        bag = Bag(np.zeros(filled.shape, np.int32), np.zeros(filled.shape, np.float32))
        bag.ids[filled], bag.weights[filled] = chosen.indices, chosen.data
        return bag


_WORD = r"\w+"


def _vectorizer(ngrams: int, **options: Any) -> TfidfVectorizer:
    return TfidfVectorizer(
        token_pattern=_WORD, ngram_range=(1, ngrams), binary=True, dtype=np.float32, **options
    )


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The known runs of up to `ngrams` lower-cased words, and the inverse document frequency of each."""

    ngrams: int
    terms: list[str]
    idf: list[float]

    @classmethod
    def fit(cls, texts: Sequence[str], ngrams: int, max_features: int) -> Vocabulary:
        """Keeps the `max_features` terms that most texts have."""
        if not any(re.search(_WORD, text) for text in texts):
            raise UsageError("the training texts hold no words; check the text column")
        vectorizer = _vectorizer(ngrams).fit(texts)
        kept = np.sort(np.argsort(vectorizer.idf_, kind="stable")[:max_features])
        return cls(ngrams, vectorizer.get_feature_names_out()[kept].tolist(), vectorizer.idf_[kept].tolist())

    @functools.cached_property
    def _fitted(self) -> TfidfVectorizer:
        vectorizer = _vectorizer(self.ngrams, vocabulary=self.terms)
        vectorizer.idf_ = np.array(self.idf, np.float32)
        return vectorizer

    def __call__(self, texts: Sequence[str]) -> Bags:
        return Bags(self._fitted.transform(texts))
