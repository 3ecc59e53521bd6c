"""A corpus's terms, kept in the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from hypdist.cores import on_all_cores
from hypdist.data.cache import Append, Cache, Piece
from hypdist.data.corpus import Corpus
from hypdist.data.ragged import Ragged
from hypdist.encoders.bag.terms import Analyzer, Found, strings_of

_PARTS = ("offsets", "text", "ids", "starts")
"""The arrays that store a `Found`: the two Arrow buffers of its terms, and the two arrays of its rows.

The cache holds all chunks' arrays end to end, with the sizes by which to cut them apart again.
"""


def terms_of(cache: Cache, corpus: Corpus, analyze: Analyzer) -> Iterator[Found]:
    """The terms of each chunk of a corpus, cached so that counting them and making features share work."""

    def found(chunks: Iterable[Corpus]) -> Iterator[Found]:
        return on_all_cores(lambda chunk: analyze(chunk.texts()), chunks)

    if corpus.key is None:
        yield from found(corpus.chunks("finding terms"))
        return

    def pieces() -> Iterator[Piece]:
        for turn, (terms, rows) in enumerate(found(cache.turns(corpus.chunks("finding terms")))):
            _, offsets, text = (np.frombuffer(buffer or b"", np.uint8) for buffer in terms.buffers())
            offsets = offsets[: 8 * (len(terms) + 1)].view(np.int64)
            parts = offsets, text[: offsets[-1]], rows.values, rows.starts
            yield Piece(turn, dict(zip(_PARTS, parts, strict=True)))

    def build(append: Append, pieces: Iterable[Piece]) -> list[list[int]]:
        sizes = []
        for piece in pieces:
            append(**piece.arrays)
            sizes.append([len(piece.arrays[name]) for name in _PARTS])
        return sizes

    key = ["terms", corpus.key, dataclasses.astuple(analyze)]
    arrays, sizes = cache.get(key, corpus.digest, build, pieces())
    for stops, lengths in zip(np.cumsum(sizes, axis=0), sizes, strict=True):
        spans = zip(_PARTS, stops, lengths, strict=True)
        offsets, text, ids, starts = (arrays[name][stop - length : stop] for name, stop, length in spans)
        yield Found(strings_of(offsets, text), Ragged(ids, starts))
