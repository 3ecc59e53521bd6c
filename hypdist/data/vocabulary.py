"""Texts as weighted bags of words, word n-grams and character n-grams."""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
import re
import unicodedata
from collections.abc import Callable

import numpy as np

from hypdist.data.corpus import Corpus
from hypdist.data.ragged import Ragged
from hypdist.errors import UsageError

_CHARACTERS = "#"
"""Starts the name of a character n-gram. No word has it."""

_OPENING = "^"
"""Starts the name of a word that is among a text's first."""

_CHARACTER_WEIGHT = 0.5
"""Against a word's 1, since each word has many."""


@functools.cache
def _word_pattern(marks: bool) -> re.Pattern[str]:
    """Python's \\w leaves out combining marks, which would cut Hindi or Thai words apart."""
    combining = (c for c in map(chr, range(0x300, 0x10000)) if marks and unicodedata.category(c)[0] == "M")
    return re.compile(rf"[\w{''.join(combining)}]+")


def _analyzer(ngrams: int, char_ngrams: int, opening_words: int, marks: bool) -> Callable[[str], set[str]]:
    find_words = _word_pattern(marks).findall

    @functools.lru_cache(2**15)
    def pieces(word: str) -> list[str]:
        word = f"<{word}>"
        sizes = range(2, char_ngrams + 1)
        return [_CHARACTERS + word[i : i + n] for n in sizes for i in range(len(word) - n + 1)]

    def terms(text: str) -> set[str]:
        words = find_words(unicodedata.normalize("NFC", text).lower())
        found = {*words, *(_OPENING + word for word in words[:opening_words])}
        for n in range(2, min(ngrams, len(words)) + 1):
            found.update(map(" ".join, zip(*(words[i:] for i in range(n)), strict=False)))
        if char_ngrams:
            found.update(*map(pieces, words))
        return found

    return terms


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The known terms of lower-cased text, and the weight of each: its inverse document frequency."""

    ngrams: int
    terms: list[str]
    idf: list[float]
    char_ngrams: int = 0
    marks: bool = False
    opening_words: int = 0

    centred = False

    @classmethod
    def fit(
        cls, corpus: Corpus, ngrams: int, char_ngrams: int, max_features: int, opening_words: int = 0
    ) -> Vocabulary:
        """Keeps the `max_features` terms that most texts have.

        To bound memory, the rarer half is forgotten whenever five times that many, or a million, are held.
        """
        analyze, limit = _analyzer(ngrams, char_ngrams, opening_words, True), max(5 * max_features, 10**6)
        counts: collections.Counter[str] = collections.Counter()
        for chunk in corpus.chunks("counting terms"):
            for text in chunk.texts():
                counts.update(analyze(text))
            if len(counts) > limit:
                counts = collections.Counter({term: counts[term] for term in _commonest(counts, limit // 2)})
        if not counts:
            raise UsageError(f"the texts of {corpus.source} hold no words; check the text column")
        terms = sorted(_commonest(counts, max_features))
        idf = 1 + np.log((1 + len(corpus)) / (1 + np.array([counts[term] for term in terms])))
        idf[[term.startswith(_CHARACTERS) for term in terms]] *= _CHARACTER_WEIGHT
        return cls(ngrams, terms, idf.round(5).tolist(), char_ngrams, True, opening_words)

    @functools.cached_property
    def _tools(self) -> tuple[Callable[[str], set[str]], dict[str, int], np.ndarray]:
        ids = {term: index for index, term in enumerate(self.terms)}
        analyze = _analyzer(self.ngrams, self.char_ngrams, self.opening_words, self.marks)
        return analyze, ids, np.array(self.idf, np.float32)

    def encode(self, chunk: Corpus) -> tuple[Ragged, np.ndarray]:
        """Each row's weights, which have length 1, and their features' ids in order."""
        if chunk.kind != "text":
            raise UsageError(f"{chunk.source} holds {chunk.kind} features, and this model takes texts")
        analyze, known, idf = self._tools
        found = (map(known.get, analyze(text)) for text in chunk.texts())
        ids = Ragged.of([sorted([i for i in row if i is not None]) for row in found], np.int32)
        return Ragged(idf[ids.values], ids.starts).normalized(), ids.values


def _commonest(counts: dict[str, int], size: int) -> list[str]:
    """Ties go by the term, so that the result is the same in every process."""
    if len(counts) <= size:
        return list(counts)
    least = np.partition(np.fromiter(counts.values(), np.int64), -size)[-size]
    above = [term for term, count in counts.items() if count > least]
    return above + heapq.nsmallest(
        size - len(above), (term for term, count in counts.items() if count == least)
    )
