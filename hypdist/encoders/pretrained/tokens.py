"""Texts as a pretrained model's tokens, packed several to a row so that little is padding."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax import Array

from hypdist.choices import Json, RowKind
from hypdist.data.cache import Append, Cache, Piece, digest
from hypdist.data.corpus import Corpus
from hypdist.data.features import power_of_two, powers_of_two
from hypdist.data.ragged import Offsets, Ragged
from hypdist.encoders.featurizer import BatchOutline, Featurizer, PortableInput
from hypdist.errors import UsageError, require_extra
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare

_SHORTEST_ROW = 32
"""The least length of a packed row, in tokens."""


class Tokens(NamedTuple):
    """A batch of texts, packed several to a row. `positions` counts from the start of each text."""

    ids: np.ndarray | Array  # (rows, length) int32, like the next two
    positions: np.ndarray | Array
    owners: np.ndarray | Array
    """Which text of the batch each token is of, or −1 for padding."""
    lengths: np.ndarray | Array  # (batch,)


@dataclasses.dataclass(frozen=True)
class Tokenizer(Featurizer):
    """All of a pretrained model but its weights."""

    definition: str
    """The text of tokenizer.json."""
    limit: int
    """Where a text is cut off, in tokens."""
    lower: bool
    """Whether Python lower-cases a text first. A new run has that step in its `definition` instead."""
    network: dict[str, Json]
    """The fields of the transformer's `TextShape`."""
    prompt: str = ""
    """What is put before each text."""
    truncation_side: Literal["left", "right"] = "right"
    """The end at which a long text loses tokens."""
    snapshot: str | None = None
    """name@commit, of a model from the Hub."""

    @property
    def pinned_source(self) -> str | None:
        return self.snapshot

    @property
    def takes(self) -> RowKind:
        return "text"

    @property
    def output_width(self) -> int:
        return self.network["width"]

    def summary(self) -> str:
        words = f"{self.network['pooling']} pooling of up to {self.limit} tokens"
        return f"{words} after the prompt {self.prompt!r}" if self.prompt else words

    def outlined(self, batch: BatchOutline) -> Tokens:
        """Lengths are taken to vary by half of their mean, and the longest to be four times that."""
        mean, length = min(batch.row_length, self.limit), power_of_two(min(4 * batch.row_length, self.limit))
        packed = batch.array((round_up(rows_for(batch.rows, mean, mean / 2, length), batch.devices), length))
        return Tokens(packed, packed, packed, batch.array((batch.rows,)))

    def portable_inputs(self) -> dict[str, PortableInput]:
        return dict.fromkeys(("ids", "mask"), PortableInput("int32", ("batch", "width")))

    def of_every_shape(self, most: int) -> Iterator[TokenRows]:
        """Made-up batches that have every shape into which up to `most` texts are packed, for a `most` ≤ 8.

        Both a packed row's length and the count of such rows are then powers of two.
        """
        for length in powers_of_two(_SHORTEST_ROW, self.limit):
            long = [0] * min(length // 2 + 1, self.limit)  # Each needs a row of this length to itself.
            for count in powers_of_two(1, most):
                yield TokenRows(Ragged.of([long] * min(count, most), np.int32))
            if most > 1:  # Several texts in one row.
                yield TokenRows(Ragged.of([long, [0]], np.int32))

    def limited(self, limit: int | None) -> Tokenizer:
        least = self.prompt_length() + 2 if self.prompt else 3  # With room for one token of a text.
        if limit is not None and not least <= limit <= self.network["positions"]:
            raise UsageError(
                f"max_tokens must be from {least} to {self.network['positions']} here, not {limit}"
            )
        return dataclasses.replace(self, limit=limit or self.limit)

    def prompt_length(self) -> int:
        """In tokens, with the one that opens a text and without the one that closes it."""
        ids = next(iter(self._encode([self.prompt]))).ids
        special = {token["id"] for token in json.loads(self.definition)["added_tokens"] if token["special"]}
        return len(ids) - 1 if ids and ids[-1] in special else len(ids)

    @functools.cached_property
    def _encode(self) -> Callable[[list[str]], Iterable[Json]]:
        tokenizers = require_extra("tokenizers", "pretrained")
        side = self.truncation_side.title()
        cut = {"max_length": self.limit, "direction": side, "strategy": "LongestFirst", "stride": 0}
        try:
            definition = json.loads(self.definition) | {"truncation": cut, "padding": None}
            return tokenizers.Tokenizer.from_str(json.dumps(definition)).encode_batch
        except Exception as error:  # It raises no narrower type.
            raise UsageError(f"cannot read the model's tokenizer: {error}") from None

    def encode(self, chunk: Corpus) -> Ragged:
        if chunk.kind != "text":
            raise UsageError(
                f"{chunk.source} holds {chunk.kind} features, and a pretrained encoder takes texts"
            )
        texts = [text.lower() for text in chunk.texts()] if self.lower else chunk.texts()
        found = Ragged.of([one.ids for one in self._encode([self.prompt + text for text in texts])], np.int32)
        if found.values.max(initial=0) >= self.network["vocabulary"]:
            raise UsageError("the model's tokenizer has more tokens than its weights have rows")
        return found

    def features(self, cache: Cache, corpus: Corpus) -> TokenRows:
        """The tokens of a corpus's texts. If the corpus is in the cache, they are cached too."""
        if corpus.key is None:
            return TokenRows(self.encode(corpus))

        def pieces() -> Iterator[Piece]:
            for turn, chunk in enumerate(cache.turns(corpus.chunks("tokenising"))):
                yield Piece(turn, vars(self.encode(chunk)))

        def build(append: Append, pieces: Iterable[Piece]) -> None:
            starts = Offsets()
            for _, arrays, _ in pieces:
                append(values=arrays["values"], starts=starts(arrays["starts"]))

        settings = [self.definition, self.limit, self.lower, self.prompt, self.truncation_side]
        key = ["tokens", corpus.key, digest(settings)]
        return TokenRows(Ragged(**cache.get(key, corpus.digest, build, pieces())[0]))


def rows_for(batch: int, mean: float, deviation: float, length: int) -> int:
    """How many rows of `length` tokens hold `batch` texts, in all but about one shuffled batch in a thousand.

    `mean` and `deviation` are those of a text's count of tokens.
    """
    return min(batch, math.ceil((mean * batch + 3 * deviation * batch**0.5) / length + 0.5))


def _packed(lengths: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """Packs texts into rows of `length` tokens: the longest first, each into the smallest gap that fits it.

    Returns where each text starts, with the rows laid end to end, and the count of rows.
    """
    starts, count = np.zeros(len(lengths), np.int64), 0
    gaps: list[tuple[int, int]] = []  # The free room at the end of each row, and that row, sorted.
    for text in np.argsort(-lengths, kind="stable").tolist():
        size = int(lengths[text])
        if (at := bisect.bisect_left(gaps, (size, 0))) < len(gaps):
            room, row = gaps.pop(at)
        else:
            room, row, count = length, count, count + 1
        starts[text] = (row + 1) * length - room
        bisect.insort(gaps, (room - size, row))
    return starts, count


@dataclasses.dataclass(frozen=True)
class TokenRows:
    """The `Features` of tokenised texts.

    Batches are not grouped by length. They are packed into a shape that is large enough for nearly all.
    """

    texts: Ragged
    least: tuple[int, int] = (0, 0)
    """The smallest shape (rows, length) of a packed batch, which `for_batches` sets."""

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        return self.texts.lengths(np.arange(0, len(self.texts), 1 + len(self.texts) // 2**16))

    @functools.cached_property
    def _length(self) -> int:
        """A packed row's length: enough for nearly any one text, and for a few of the usual ones together."""
        usual = min(3 * self._sample.mean(), self._sample.max())
        return power_of_two(math.ceil(max(_SHORTEST_ROW, usual, np.quantile(self._sample, 0.9995))))

    def _length_for(self, lengths: np.ndarray) -> int:
        return max(self._length, self.least[1], power_of_two(int(lengths.max())))

    def for_batches(self, batches: Sequence[np.ndarray]) -> TokenRows:
        lengths = [self.texts.lengths(rows) for rows in batches]
        length = max(map(self._length_for, lengths))
        most = max(_packed(one, length)[1] for one in lengths)
        # The small batches that a server sees would otherwise each have a shape of their own.
        step = power_of_two(most) // (8 if len(batches[0]) > 8 else 1)
        return dataclasses.replace(self, least=(round_up(most, step or 1), length))

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Tokens:
        lengths = self.texts.lengths(rows)
        length = self._length_for(lengths)
        starts, needed = _packed(lengths, length)
        count = self.least[0] or rows_for(size, self._sample.mean(), self._sample.std(), length)
        while count < needed:
            count = math.ceil(1.25 * count)
        count = round_up(count, share.devices)
        owners, entries = self.texts.entries(rows)
        positions = entries - self.texts.starts[rows][owners]
        arrays = np.zeros((3, count * length), np.int32)  # The ids, positions and owners of `Tokens`.
        arrays[2] = -1
        arrays[:, starts[owners] + positions] = self.texts.values[entries], positions, owners
        ids, places, texts = arrays.reshape(3, count, length)[:, share.of(np.arange(count))]
        return Tokens(ids, places, texts, share.of(np.pad(lengths, (0, size - len(rows)))).astype(np.int32))
