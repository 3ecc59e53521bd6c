"""Texts as weighted bags of words, word n-grams and character n-grams."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hypdist.choices import RowKind
from hypdist.cores import on_all_cores
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import Features
from hypdist.data.ragged import Ragged
from hypdist.encoders.bag import batches
from hypdist.encoders.bag.cached_terms import terms_of
from hypdist.encoders.bag.terms import UNSPACED, Analyzer, Found, are_words, familiarity, is_piece, numbered
from hypdist.encoders.featurizer import BatchOutline, Featurizer, PortableInput
from hypdist.errors import UsageError

_CHARACTER_WEIGHT = 0.5
"""Against a word's 1, since each word has many."""

_ACCIDENTS = 10
"""`without_accidents` drops accidents only if there are more than this many for each text.

Where there are fewer, they are mostly rare names.
"""


class _Counts(NamedTuple):
    terms: pa.Array
    texts: np.ndarray
    """How many texts have each."""

    @classmethod
    def merged(cls, parts: list[_Counts]) -> _Counts:
        terms, which = numbered([part.terms for part in parts])
        return cls(terms, np.bincount(which, np.concatenate([part.texts for part in parts])).astype(np.int64))

    def take(self, indices: np.ndarray) -> _Counts:
        return _Counts(self.terms.take(indices), self.texts[indices])

    def without_accidents(self, rows: int) -> _Counts:
        """Drops the accidents: n-grams that start in a script without spaces, and that only one text has.

        In long texts most of them straddle two words, and only add noise. `rows` is the count of texts.
        """
        accidents = self.texts == 1
        runs = pc.match_substring_regex(self.terms.filter(accidents), f"^{UNSPACED.pattern}.* ")
        accidents[accidents] = runs.to_numpy(zero_copy_only=False)
        return self.take(np.flatnonzero(~accidents)) if accidents.sum() > _ACCIDENTS * rows else self

    def commonest(self, size: int) -> _Counts:
        """Ties go by the term, so that the result is the same in every process."""
        if len(self.texts) <= size:
            return self
        least = np.partition(self.texts, -size)[-size]
        above, tied = np.flatnonzero(self.texts > least), np.flatnonzero(self.texts == least)
        first = pc.partition_nth_indices(self.terms.take(tied), pivot=size - len(above)).to_numpy()
        return self.take(np.concatenate([above, tied[first[: size - len(above)]]]))


@dataclasses.dataclass(frozen=True)
class Vocabulary(Featurizer):
    """The known terms of lower-cased text, and the weight of each: its inverse document frequency."""

    ngrams: int
    terms: list[str]
    idf: list[float]
    # The next four, like `ngrams`, are the settings of its `Analyzer`.
    char_ngrams: int = 0
    marks: bool = False
    opening_words: int = 0
    symbols: bool = False
    added: list[int] | None = None
    """The positions of the terms that an update brought."""

    @property
    def takes(self) -> RowKind:
        return "text"

    def summary(self) -> str:
        return f"{len(self.terms):,} features"

    def outlined(self, batch: BatchOutline) -> batches.Packed:
        return batches.Packed.outlined(batch)

    def portable_inputs(self) -> dict[str, PortableInput]:
        return batches.PORTABLE

    @classmethod
    def fit(
        cls,
        cache: Cache,
        corpus: Corpus,
        ngrams: int,
        char_ngrams: int,
        max_features: int,
        opening_words: int = 0,
    ) -> Vocabulary:
        """Keeps the `max_features` terms that most texts have.

        To bound memory, counting has a limit of five times that many terms, and at least a million. When it
        passes the limit, it keeps the commonest terms, up to half of the limit, and forgets the others.
        """
        analyze = Analyzer(ngrams, char_ngrams, opening_words, marks=True, symbols=True)
        limit = max(5 * max_features, 10**6)

        def count(found: Found) -> _Counts:
            return _Counts(found.terms, np.bincount(found.rows.values, minlength=len(found.terms)))

        parts: list[_Counts] = []
        corpora = [corpus] if corpus.beside is None else [corpus, corpus.beside]
        total = sum(map(len, corpora))
        for part in on_all_cores(
            count, (found for one in corpora for found in terms_of(cache, one, analyze))
        ):
            parts.append(part)
            # Merging only once the new terms outnumber the old keeps the time linear.
            if sum(len(part.texts) for part in parts[1:]) > len(parts[0].texts):
                counts = _Counts.merged(parts)
                parts = [counts.commonest(limit // 2) if len(counts.texts) > limit else counts]
        counts = _Counts.merged(parts).without_accidents(total).commonest(max_features)
        if not len(counts.texts):
            raise UsageError(f"the texts of {corpus.source} hold no words; check the text column")
        terms, texts = counts.take(pc.sort_indices(counts.terms).to_numpy())
        idf = 1 + np.log((1 + total) / (1 + texts))
        names = terms.to_pylist()
        idf[list(map(is_piece, names))] *= _CHARACTER_WEIGHT
        return cls(ngrams, names, idf.round(5).tolist(), char_ngrams, True, opening_words, True)

    def extended(self, fitted: Vocabulary) -> Vocabulary:
        """With the further terms of one that was fitted to new rows. They come last."""
        known = set(self.terms)
        new = [position for position, term in enumerate(fitted.terms) if term not in known]
        return dataclasses.replace(
            self,
            terms=self.terms + [fitted.terms[position] for position in new],
            idf=self.idf + [fitted.idf[position] for position in new],
            added=list(range(len(self.terms), len(self.terms) + len(new))),
        )

    def shuffled(self) -> Vocabulary:
        """The same terms in a fixed random order, so that every range of ids is used about as often.

        In alphabetical order, the character n-grams lie together, and they are most of a text's terms.
        """
        # RandomState, unlike Generator, promises the same stream in every NumPy version.
        order = np.random.RandomState(0).permutation(len(self.terms)).tolist()
        terms, idf = [self.terms[i] for i in order], [self.idf[i] for i in order]
        return dataclasses.replace(self, terms=terms, idf=idf)

    @functools.cached_property
    def _ids_and_idf(self) -> tuple[dict[str, int], np.ndarray]:
        # Arrow's own look-up would hash the whole vocabulary again for each query.
        return dict(zip(self.terms, itertools.count())), np.array(self.idf, np.float32)

    @functools.cached_property
    def _is_word(self) -> np.ndarray:
        return are_words(self.terms)

    def familiarity(self, features: Features, rows: np.ndarray) -> np.ndarray:
        if not isinstance(features, batches.Bags):
            return super().familiarity(features, rows)
        return familiarity(self._is_word, Ragged(features.ids, features.weights.starts), rows)

    def _analyzer(self, corpus: Corpus) -> Analyzer:
        if corpus.kind != "text":
            raise UsageError(f"{corpus.source} holds {corpus.kind} features, and this model takes texts")
        return Analyzer(self.ngrams, self.char_ngrams, self.opening_words, self.marks, self.symbols)

    def encode(self, chunk: Corpus) -> tuple[Ragged, np.ndarray]:
        return self._analyzer(chunk).weighted(chunk.texts(), *self._ids_and_idf)

    def encode_cached(self, cache: Cache, corpus: Corpus) -> Iterator[tuple[Ragged, np.ndarray]]:
        """`encode` for this process's chunks of a corpus that is in the cache."""
        return on_all_cores(self._weighted, cache.turns(terms_of(cache, corpus, self._analyzer(corpus))))

    def _weighted(self, found: Found) -> tuple[Ragged, np.ndarray]:
        return found.weighted(*self._ids_and_idf)
