"""The terms of many texts at once, found by Arrow's and NumPy's kernels, which can run in threads."""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hypdist.data.ragged import Ragged
from hypdist.data.rows import KNOWN_NOTHING, KNOWN_PIECES, KNOWN_WORDS

CHARACTERS = "#"
"""Starts the name of a character n-gram. No word of letters has it."""

OPENING = "^"
"""Starts the name of a word that is among a text's first."""

UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3005-\u3007"
    "\u3040-\u312f\u31f0-\u31ff\u3400-\u9fff\ua000-\ua4cf\ua980-\ua9df\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)
"""Scripts that put no space between words: Han, kana, Thai, Lao, Tibetan, Myanmar, Khmer and a few more."""

_UNSPACED_RUN = 3
"""In those scripts, runs of up to this many characters are terms."""

_GAP, _LETTER, _MARK, _SYLLABLE, _SYMBOL, _DASH = range(6)
"""The kinds of character, whose order `Analyzer._words` relies on.

A gap parts words, and letters and digits join into one. A combining mark goes with the character before it.
A syllable, which is a character of an `UNSPACED` script, is a word on its own, and so is a symbol. A dash
becomes a symbol or a gap.
"""

_WORDLIKE = _LETTER, _MARK, _SYLLABLE

_FEW_CHARACTERS = 1000
"""Up to about this much text, plain Python is quicker than the hundred or so calls of Arrow and NumPy."""

_TEXT = pa.large_string()


class Found(NamedTuple):
    """The terms that were found in some texts."""

    terms: pa.Array
    """The distinct terms, sorted."""
    rows: Ragged
    """For each text: the distinct positions of its terms in `terms`, in ascending order."""

    def weighted(self, known: Mapping[str, int], idf: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """Each text's weights, scaled to length 1, and the feature id of each weight.

        `known` maps a term to its feature id, and any other term is dropped.
        """
        terms = self.terms.to_numpy(zero_copy_only=False).tolist()
        lookup = np.fromiter(map(known.get, terms, itertools.repeat(-1)), np.int32, len(terms))
        ids, starts = lookup.take(self.rows.values), self.rows.starts
        if len(unknown := np.flatnonzero(ids < 0)):
            ids, starts = ids[ids >= 0], starts - np.searchsorted(unknown, starts)
        return Ragged(idf.take(ids), starts).normalized(), ids


class _Word(NamedTuple):
    spelling: str
    kind: int
    touches: bool
    """Whether there is no gap between it and the word before."""


@dataclasses.dataclass(frozen=True)
class Analyzer:
    """Splits texts into terms: words, word n-grams, character n-grams, and a text's opening words.

    Stored runs rely on these terms, so they must never change.
    """

    ngrams: int
    char_ngrams: int
    opening_words: int
    marks: bool
    """Whether combining marks are part of a word. Without them, Hindi and Thai words fall apart."""
    symbols: bool = False
    """Whether a symbol is a word, and so is each character of a script without spaces."""

    def __call__(self, texts: Sequence[str]) -> Found:
        words, rows, kinds, touching = self._words(texts)
        # Each part is some terms, with the text that each came from.
        parts = [(words, rows), *_runs(words, rows, self.ngrams, " ")]
        if (alone := kinds == _SYLLABLE).any():
            # A script without spaces does not show where its words end, so every short run of its characters
            # is a term. Runs stay within a stretch: adjacent syllables, with nothing between them.
            stretches = np.cumsum(~(touching & alone & np.roll(alone, 1)))[alone]
            row_of = np.zeros(stretches[-1] + 1, np.int32)
            row_of[stretches] = rows[alone]
            runs = _runs(words.filter(alone), stretches, _UNSPACED_RUN, " ")
            parts += [(items, row_of[owners]) for items, owners in runs]
        if self.opening_words:
            position_in_text = np.arange(len(rows)) - np.searchsorted(rows, rows)
            opening = position_in_text < self.opening_words
            parts.append((_joined(OPENING, words.filter(opening)), rows[opening]))
        word_rows = np.concatenate([owners for _, owners in parts])
        strings = [items for items, _ in parts]

        # The character n-grams, or pieces, come only from words of letters. They go last in `strings`.
        pieces = None
        if (kinds != _LETTER).any():
            words, rows = words.filter(kinds == _LETTER), rows[kinds == _LETTER]
        if self.char_ngrams and len(words):  # Each distinct word is cut up once.
            distinct, word_ids = numbered([words])
            pieces = _pieces(distinct, self.char_ngrams)
            strings.append(_joined(CHARACTERS, pieces.values))
        terms, which = numbered(strings)
        order = pc.sort_indices(terms).to_numpy()

        # A key has a text's index in its high bits, and a term's rank in sorted order in its low `bits`.
        # One sort of the keys orders each text's terms, and brings their repeats together.
        bits = len(terms).bit_length()
        dtype: Any = np.int32 if len(texts) << bits < 2**31 else np.int64
        ranks = np.empty(len(terms), dtype)
        ranks[order] = np.arange(len(terms))
        of_words, of_pieces = which[: len(word_rows)], which[len(word_rows) :]
        keys = ranks[of_words] | (word_rows.astype(dtype) << bits)
        if pieces is not None:  # Each occurrence of a word gets the pieces of that distinct word.
            offsets = pa.array(pieces.starts)
            piece_ranks = pa.LargeListArray.from_arrays(offsets, ranks[of_pieces]).take(word_ids)
            owners = np.repeat(rows.astype(dtype) << bits, pieces.lengths(word_ids))
            keys = np.concatenate([keys, owners | piece_ranks.values.to_numpy()])
        keys.sort()
        keys = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])  # Drops the repeats.
        starts = np.searchsorted(keys, np.arange(len(texts) + 1, dtype=dtype) << bits)
        positions = (keys & ((1 << bits) - 1)).astype(np.int32, copy=False)
        return Found(terms.take(order), Ragged(positions, starts))

    def weighted(
        self, texts: Sequence[str], known: Mapping[str, int], idf: np.ndarray
    ) -> tuple[Ragged, np.ndarray]:
        """`Found.weighted` for these texts' terms, by whichever way is quicker."""
        if len(texts) + sum(map(len, texts)) > _FEW_CHARACTERS:
            return self(texts).weighted(known, idf)
        ids = Ragged.of(
            [[known[term] for term in self.of_one(text) if term in known] for text in texts], np.int32
        )
        return Ragged(idf.take(ids.values), ids.starts).normalized(), ids.values

    def of_one(self, text: str) -> list[str]:
        """One text's distinct terms, sorted. They are those that a call finds, but found in plain Python."""
        words = self._words_of_one(unicodedata.normalize("NFC", text).lower())
        spellings = [word.spelling for word in words]
        terms = {OPENING + spelling for spelling in spellings[: self.opening_words]}
        stretch = 0  # How many adjacent syllables end here.
        for end, (spelling, kind, touches) in enumerate(words, 1):
            stretch = (stretch * touches + 1) if kind == _SYLLABLE else 0
            longest = max(min(self.ngrams, end), min(_UNSPACED_RUN, stretch), 1)
            terms.update(" ".join(spellings[end - size : end]) for size in range(1, longest + 1))
            if kind == _LETTER:
                marked = f"<{spelling}>"
                for size in range(2, self.char_ngrams + 1):
                    terms.update([CHARACTERS + marked[i : i + size] for i in range(len(marked) - size + 1)])
        return sorted(terms)

    def _words_of_one(self, lowered: str) -> list[_Word]:
        """By the rules of `_words`."""
        kinds = [_GAP, *map(self._kind, lowered), _GAP]
        starts: list[tuple[int, int]] = [(0, _GAP)]  # Where each word or gap begins, and its kind.
        for place, (before, kind, after) in enumerate(zip(kinds, kinds[1:], kinds[2:], strict=False)):
            current = starts[-1][1]
            if kind == _DASH:
                kind = _SYMBOL if (before in _WORDLIKE) != (after in _WORDLIKE) else _GAP
            elif kind == _MARK and current == _GAP:
                kind = _LETTER
            if kind != _MARK and (kind != current or kind > _LETTER):
                starts.append((place, kind))
        starts.append((len(lowered), _GAP))
        return [
            _Word(lowered[start:stop], kind, touches=before != _GAP)
            for (_, before), (start, kind), (stop, _) in zip(starts, starts[1:], starts[2:], strict=False)
            if kind != _GAP
        ]

    def _kind(self, character: str) -> int:
        category = unicodedata.category(character)
        if category[0] == "M" and (self.symbols or (self.marks and character < "\U00010000")):
            return _MARK
        if character.isalnum() or character == "_":
            return _SYLLABLE if self.symbols and UNSPACED.match(character) else _LETTER
        if self.symbols and character in "-\u2010\u2011\u2013":
            return _DASH
        return _SYMBOL if self.symbols and (category[0] == "S" or character in "#%&*@") else _GAP

    def _words(self, texts: Sequence[str]) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
        """The words in order; and for each its text, its kind, and whether it touches the one before."""
        # Arrow's own case and letters differ from Python's: for a final sigma, for İ, and by Unicode version.
        lowered = [unicodedata.normalize("NFC", text).lower() for text in texts]
        # The code points of all the texts, with a space around each. `_kind` runs once for each distinct one.
        codes = np.frombuffer(" ".join(["", *lowered, ""]).encode("utf-32-le"), np.uint32)
        table = np.zeros(codes.max() + 1, np.int8)
        table[codes] = 1
        table[table > 0] = [self._kind(chr(code)) for code in np.flatnonzero(table).tolist()]
        kinds = table.take(codes)
        # A dash is a sign where it touches a word on one side only, as in A- and -5.
        if len(dashes := np.flatnonzero(kinds == _DASH)):
            before, after = (np.isin(kinds[dashes + side], _WORDLIKE) for side in (-1, 1))
            kinds[dashes] = np.where(before != after, _SYMBOL, _GAP)
        marks = np.flatnonzero(kinds == _MARK)
        if len(marks):  # A mark takes the kind of its base: the last character before it that is no mark.
            bases = np.maximum.accumulate(np.where(np.diff(marks, prepend=-1) > 1, marks, 0)) - 1
            kinds[marks] = np.maximum(kinds[bases], _LETTER)
            marks = marks[kinds[bases] != _GAP]
        # A break comes where the kind changes and before each syllable or symbol, but not between a mark and
        # its base. Marks that follow a gap have no base, and count as letters.
        breaks = (kinds[1:] != kinds[:-1]) | (kinds[1:] > _LETTER)
        breaks[marks - 1] = False
        edges = np.flatnonzero(breaks) + 1  # Where each word or gap begins.
        chosen = np.flatnonzero(kinds[edges])
        starts = edges[chosen]
        rows = np.searchsorted(np.cumsum([len(text) + 1 for text in lowered]), starts, side="right")
        # Arrow's strings are UTF-8, so the edges become offsets in bytes. In ASCII they already are.
        text = np.frombuffer(codes.tobytes().decode("utf-32-le").encode(), np.uint8)
        offsets = edges if len(text) == len(codes) else _character_starts(text)[edges]
        words = strings_of(np.append(offsets, len(text)), text).take(chosen)
        return words, rows.astype(np.int32), kinds[starts], kinds[starts - 1] != _GAP


def is_piece(term: str) -> bool:
    """Whether it is a character n-gram. The symbol # is also a word, and may start a word n-gram."""
    return term.startswith(CHARACTERS) and term[1:2] not in ("", " ")


def familiarity(is_word: np.ndarray, ids: Ragged, rows: np.ndarray) -> np.ndarray:
    """As `Featurizer.familiarity`, given each term's `is_word` and each row's known terms."""
    owners, entries = ids.entries(rows)
    has_word = np.bincount(owners, is_word[ids.values[entries]], len(rows)) > 0
    return np.where(has_word, KNOWN_WORDS, np.where(ids.lengths(rows) > 0, KNOWN_PIECES, KNOWN_NOTHING))


def are_words(terms: Sequence[str]) -> np.ndarray:
    """Which are words or runs of them. A symbol on its own does not count, as it says little of a text."""
    return np.fromiter(
        (not is_piece(term) and any(map(str.isalnum, term)) for term in terms), bool, len(terms)
    )


def numbered(parts: Sequence[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """The distinct strings, and the place among them of each string of the parts."""
    encoded = pc.dictionary_encode(pa.concat_arrays(parts))
    return encoded.dictionary, encoded.indices.to_numpy()


def _joined(*parts: pa.Array | str) -> pa.Array:
    strings = (pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*strings)


def _runs(items: pa.Array, owners: np.ndarray, most: int, gap: str) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """For each length from 2 to `most`: the runs of neighbouring items with one owner, and that owner."""
    runs, last = items, np.arange(len(items))
    goes_on = np.append(owners[1:] == owners[:-1], False)
    for _ in range(1, most):
        if not (longer := goes_on[last]).any():
            return
        last = last[longer] + 1
        runs = _joined(runs.filter(longer), gap, items.take(last))
        yield runs, owners[last]


def _pieces(words: pa.Array, most: int) -> Ragged:
    """Each word's runs of 2 to `most` characters, with < and > for its ends. The values are Arrow's."""
    marked = _joined("<", words, ">")
    lengths = pc.utf8_length(marked).to_numpy()
    text = np.frombuffer(marked.buffers()[2], np.uint8, pc.sum(pc.binary_length(marked)).as_py())
    characters = strings_of(np.append(_character_starts(text), len(text)), text)
    runs, parts = zip(*_runs(characters, np.repeat(np.arange(len(words)), lengths), most, ""), strict=True)
    owners = np.concatenate(parts)
    return Ragged.from_lengths(
        pa.concat_arrays(runs).take(np.argsort(owners, kind="stable")), np.bincount(owners)
    )


def strings_of(offsets: np.ndarray, text: np.ndarray) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def _character_starts(text: np.ndarray) -> np.ndarray:
    return np.flatnonzero(text >> 6 != 2)  # UTF-8's later bytes are 10xxxxxx.
