"""Parsed rows, as arrays: a few in memory, or all of a data set in the cache."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hypdist.choices import Json, RowKind
from hypdist.data import formats
from hypdist.data.cache import Append, Cache, Piece, file_stamps
from hypdist.data.labels import number_of
from hypdist.data.ragged import Offsets, Ragged
from hypdist.data.rows import Declared, Label, Locator, Reading, Row, kind_of
from hypdist.errors import UsageError
from hypdist.terminal import progress

CHUNK_ROWS, CHUNK_ENTRIES = 8192, 2**19
"""A chunk ends once it has this many rows, or this many entries (bytes of text, or features' values)."""


class Names:
    """Gives each distinct label a number, in order of first appearance.

    With `by_value`, labels that are the same number, such as +1 and 1, are one, spelled as it first was.
    """

    def __init__(self, by_value: bool = False) -> None:
        self.labels: list[Label] = []
        self._ids: dict[object, int] = {}
        self._by_value = by_value

    def number(self, label: Label) -> int:
        value = number_of(label) if self._by_value else None
        index = self._ids.setdefault(str(label) if value is None else value, len(self.labels))
        if index == len(self.labels):
            self.labels.append(label)
        return index

    def __call__(self, labels: Iterable[Label]) -> list[int]:
        """The numbers of one row's labels, without repeats."""
        return list(dict.fromkeys(map(self.number, labels)))


@dataclasses.dataclass(frozen=True)
class Corpus:
    source: str
    kind: RowKind
    names: Sequence[Label]
    """What each number in `labels` stands for. A range, where a header gave the label count."""
    labels: Ragged
    content: Ragged
    """UTF-8 bytes, packed locators, or features' values."""
    ids: np.ndarray
    """For sparse rows, the feature id of each of `content.values`. Otherwise empty."""
    declared: Declared = dataclasses.field(default_factory=Declared)
    digest: str = ""
    key: object = None
    """Its key in the cache, if it is there."""
    beside: Corpus | None = None
    """The classes' texts, whose words a vocabulary that is built from this corpus should include too."""

    @classmethod
    def of(cls, rows: Sequence[Row], source: str, names: Names | None = None) -> Corpus:
        names, kind, classes = names or Names(), kind_of(rows[0].content), rows[0].classes
        labels = [list(dict.fromkeys(row.labels)) if classes else names(row.labels) for row in rows]
        parts: list[Any] = [row.content.values if kind == "sparse" else row.content for row in rows]
        if kind == "text":
            parts = [text.encode(errors="replace") for text in parts]
        elif kind == "image":
            parts = [locator.packed() for locator in parts]
        values = (
            np.frombuffer(b"".join(parts), np.uint8) if kind in ("text", "image") else np.concatenate(parts)
        )
        ids = np.concatenate([row.content.ids for row in rows]) if kind == "sparse" else np.empty(0, np.int32)
        return cls(
            source,
            kind,
            range(classes) if classes else names.labels,
            Ragged.of(labels, np.int32),
            Ragged.from_lengths(values, list(map(len, parts))),
            ids,
            next((row for row in rows if row.labels), rows[0]).declared,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        """A phrase that identifies its rows and their order."""
        arrays = (*vars(self.labels).values(), *vars(self.content).values(), self.ids)
        whole = (
            self.digest
            or hashlib.sha256(b"".join([*map(bytes, arrays), repr(self.names).encode()])).hexdigest()
        )
        return f"{len(self):,} rows with the digest {whole[:12]}"

    def texts(self) -> list[str]:
        whole, starts = self.content.values.tobytes(), self.content.starts.tolist()
        return [whole[start:stop].decode() for start, stop in itertools.pairwise(starts)]

    def chunks(self, task: str) -> Iterator[Corpus]:
        """Its rows in order, with a progress bar."""
        starts, start = self.content.starts, 0
        with progress(len(self)) as report:
            while start < len(self):
                fitting = int(np.searchsorted(starts, starts[start] + CHUNK_ENTRIES))
                stop = min(len(self), start + CHUNK_ROWS, fitting)
                yield dataclasses.replace(
                    self,
                    labels=self.labels.part(start, stop),
                    content=self.content.part(start, stop),
                    ids=self.ids[starts[start] : starts[stop]],
                )
                report(start := stop, f"{task}: {stop:,} of {len(self):,} rows")


def in_groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Consecutive rows, in lists that end at `CHUNK_ROWS` rows or once they reach `CHUNK_ENTRIES` entries."""
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += 0 if row.content is None else len(getattr(row.content, "ids", row.content))
        if len(group) == CHUNK_ROWS or size >= CHUNK_ENTRIES:
            yield group
            group, size = [], 0
    if group:
        yield group


def from_files(cache: Cache, pattern: Path, reading: Reading) -> Corpus:
    key = [Path(pattern).absolute(), dataclasses.astuple(reading)]
    stamp = file_stamps(formats.sources_of(pattern))

    def keep(number: int) -> bool:
        return stamp is None or cache.has_turn(number // CHUNK_ROWS)

    rows = formats.read(pattern, reading, keep=keep)
    return from_rows(cache, rows, str(pattern), key, stamp, reading.exact_labels)


def from_rows(
    cache: Cache, rows: Iterable[Row], source: str, key: object, stamp: object, exact_labels: bool = False
) -> Corpus:
    """The cached corpus for `key` and `stamp`. `rows` are read only if the cache lacks it.

    In a team, `rows` are only this process's turns: blocks of `CHUNK_ROWS` rows, dealt in rotation.
    """

    def pieces() -> Iterator[Piece]:
        count = 0
        with progress(None) as report:
            for turn, block in itertools.groupby(enumerate(rows), lambda pair: pair[0] // CHUNK_ROWS):
                for group in in_groups(row for _, row in block):
                    chunk = Corpus.of(group, source, Names(group[0].declared.numbered and not exact_labels))
                    arrays = {
                        "labels": chunk.labels.values,
                        "label_starts": chunk.labels.starts,
                        "content": chunk.content.values,
                        "starts": chunk.content.starts,
                        "ids": chunk.ids,
                        # `build` hashes these bytes into the corpus's digest, and does not store them.
                        "digested": np.frombuffer(b"".join(map(_as_bytes, group)), np.uint8),
                    }
                    facts = {
                        "kind": chunk.kind,
                        "names": stored_names(chunk.names),
                        "declared": chunk.declared,
                    }
                    yield Piece(turn, arrays, facts)
                    report(count := count + len(group), f"reading {source}: {count:,} rows")

    def build(append: Append, pieces: Iterable[Piece]) -> dict[str, Json]:
        label_starts, starts, digest, names, facts = Offsets(), Offsets(), hashlib.sha256(), None, None
        for _, arrays, facts in pieces:
            digest.update(arrays.pop("digested").data)
            if isinstance(facts["names"], list):  # Each piece numbered its labels alone, so renumber them.
                names = names or Names(Declared.from_json(facts["declared"]).numbered and not exact_labels)
                arrays["labels"] = np.fromiter(map(names.number, facts["names"]), np.int32)[arrays["labels"]]
            offsets = {
                "label_starts": label_starts(arrays["label_starts"]),
                "starts": starts(arrays["starts"]),
            }
            append(**arrays | offsets)
        if facts is None:
            raise UsageError(f"{source} has no rows")
        return facts | {"digest": digest.hexdigest()} | ({"names": names.labels} if names else {})

    arrays, facts = cache.get(["rows", key], stamp, build, pieces())
    return Corpus(
        source,
        facts["kind"],
        restored_names(facts["names"]),
        Ragged(arrays["labels"], arrays["label_starts"]),
        Ragged(arrays["content"], arrays["starts"]),
        arrays["ids"],
        Declared.from_json(facts["declared"]),
        facts["digest"],
        key,
    )


def _as_bytes(row: Row) -> bytes:
    """What a row adds to its corpus's digest. Run folders store that digest, so this must never change."""
    labels, content = "\x1f".join(map(str, row.labels)), row.content
    if isinstance(content, Locator):  # Each host may keep its images where it likes.
        content = f"{Path(content.path).name}\0{content.record}"
    if isinstance(content, str):
        return f"{labels}\0{content}\0".encode(errors="replace")
    body = content.tobytes() if isinstance(content, np.ndarray) else b"".join(a.tobytes() for a in content)
    return f"{labels}\0{row.classes}\0{len(body)}\0".encode() + body


def stored_names(names: Sequence[Label]) -> Json:
    return {"count": len(names)} if isinstance(names, range) else names


def restored_names(stored: Json) -> Sequence[Label]:
    return range(stored["count"]) if isinstance(stored, dict) else stored
