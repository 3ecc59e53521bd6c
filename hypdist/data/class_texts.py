"""What the classes are called: checking their texts, and choosing those that a step encodes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from hypdist.data import corpus, spelling
from hypdist.data.batches import Batch, ClassTexts, Dataset
from hypdist.data.cache import Cache, digest
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus
from hypdist.data.features import Features, RowCount
from hypdist.data.labels import checked_label, normalised
from hypdist.data.rows import Label, Reading, Row
from hypdist.errors import UsageError
from hypdist.kernels.tile import NO_LOGIT
from hypdist.losses.frequencies import Frequencies
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare
from hypdist.sharding.rows import NO_ROW
from hypdist.terminal import warn

Texts = Mapping[Label, str]


def checked(pairs: Iterable[tuple[object, object]], classes: Classes, reading: Reading, where: str) -> Texts:
    """Each label's text, with the labels spelled as the classes are."""
    pairs = list(pairs)
    labels = [checked_label(one.item() if isinstance(one, np.generic) else one, where) for one, _ in pairs]
    labels = labels if reading.vetted else normalised(labels)
    if len(labels) < len(pairs):
        raise UsageError(f"{where}: a text has an empty label")
    found: dict[str, tuple[Label, str]] = {}
    for label, (_, text) in zip(spelling.matched(labels, classes, reading, where), pairs, strict=True):
        if not isinstance(text, str):
            raise UsageError(f"{where}: the label {label} needs a text, not {text!r:.60}")
        if (earlier := found.setdefault(str(label), (label, text.strip()))[1]) != text.strip():
            raise UsageError(f"{where} gives {label} two texts, {earlier[:40]!r} and {text[:40]!r}; keep one")
    if empty := [label for label, text in found.values() if not text]:
        warn(f"{where}: empty texts are left out: {len(empty):,}, the first for the label {empty[0]}")
    if len(empty) == len(found):
        raise UsageError(f"{where} has no class with a text")
    return {label: text for label, text in found.values() if text}


def named(classes: Classes, texts: Texts, where: str) -> Classes:
    """Training's classes with their texts, and after them those that only have a text."""
    if (classes.ids(list(texts)) < 0).all():
        raise UsageError(
            f"{where} has none of the training labels: it has {next(iter(texts))!r} where they have "
            f"{classes.labels[0]!r}"
        )
    return classes.with_texts(texts)


def as_corpus(cache: Cache, classes: Classes, key: object) -> Corpus:
    """The classes' texts as a cached corpus, in which row i is the text of class i."""
    assert classes.texts is not None
    rows = (Row([], text) for text in classes.texts)
    return corpus.from_rows(
        Cache(cache.folder), rows, "the class texts", ["texts", key], digest(classes.texts)
    )


@dataclasses.dataclass(frozen=True)
class WithTexts:
    """A source of batches that also carry the texts of a sample of classes.

    The sample is the batch's labels, and `drawn` random classes.
    """

    rows: Dataset
    classes: Classes
    texts: Features
    drawn: int
    seed: int
    batch_size: int
    """The rows in a batch, before it is padded for the mesh."""
    frequencies: Frequencies | None = None
    """What the classes are drawn by. With None, one comes from each of `drawn` equal ranges of class ids."""

    def __len__(self) -> int:
        return len(self.rows)

    def chosen(
        self, ids: np.ndarray, size: int, share: BatchShare, weights: np.ndarray | None = None
    ) -> ClassTexts:
        """This process's share of the classes `ids`, padded to `size`.

        `weights` is how many classes each one stands for, by default 1.
        """

        def filled(values: np.ndarray, fill: float) -> np.ndarray:
            return share.of(np.pad(values, (0, size - len(ids)), constant_values=fill))

        logarithms = np.log(np.ones(len(ids)) if weights is None else weights).astype(np.float32)
        return ClassTexts(
            filled(ids.astype(np.int32), NO_ROW),
            filled(logarithms, NO_LOGIT),
            filled(self.classes.has_text[ids], False),
            self.texts.read(ids, size, share),
        )

    def batch(self, indices: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Batch:
        """Samples as `sample_classes` does, but on the host, which has to read the sampled texts."""
        rows, count = self.rows, len(self.classes)
        labels = rows.class_ids[rows.labels.values[rows.labels.entries(rows.rows(indices))[1]]]
        draws, draw_weights = self._draws(np.random.RandomState([self.seed, epoch, indices[0]]))
        ids = np.union1d(labels, draws)
        weights = np.bincount(ids.searchsorted(draws), draw_weights, len(ids))
        weights[ids.searchsorted(labels)] = 1  # A label stands for itself, even if it was drawn too.
        # Room for the draws and an average batch's labels. It grows in steps, so that few shapes compile.
        room = len(draws) + math.ceil(min(self.batch_size, len(rows)) * len(rows.labels.values) / len(rows))
        while room < len(ids):
            room = math.ceil(1.25 * room)
        chosen = self.chosen(ids, round_up(min(room, count), share.devices), share, weights)
        chosen = chosen._replace(rows=RowCount(min(room, count)))
        return rows.batch(indices, size, share, epoch)._replace(classes=chosen)

    def _draws(self, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """Random class ids, and how many classes each stands for."""
        count = min(self.drawn, len(self.classes))
        if self.frequencies is not None:
            return self.frequencies.draw(rng.randint(2**32, size=count, dtype=np.uint32))
        edges = np.arange(count + 1) * len(self.classes) // count
        return rng.randint(edges[:-1], edges[1:]), np.diff(edges)
