"""From files, Grain data sets and Python values to the data sets that a model takes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from hypdist.data import corpus, elements, files, formats
from hypdist.data.batches import Dataset
from hypdist.data.cache import Cache
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus, Names
from hypdist.data.elements import GrainDataset
from hypdist.data.features import Arrays, Features
from hypdist.data.featurizers import Featurizer
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, Reading
from hypdist.data.vocabulary import Vocabulary
from hypdist.encoders.own import Featurize, OwnSpec
from hypdist.encoders.spec import EncoderSpec
from hypdist.errors import UsageError


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def read_corpus(cache: Cache, source: Path | GrainDataset, reading: Reading, role: str) -> Corpus:
    """Files, or a Grain data set of texts or vectors."""
    if is_path(source):
        return corpus.from_files(cache, Path(source), reading)
    rows = elements.as_rows(map(elements.split, elements.checked(source)))
    return corpus.from_rows(cache, rows, elements.SOURCE, role, None)


@dataclasses.dataclass(frozen=True)
class Inputs:
    encoder: EncoderSpec
    classes: Classes
    featurizer: Featurizer | None
    featurize: Featurize | None
    cache: Cache

    @property
    def raw(self) -> bool:
        """Whether examples go to the user's encoder as they are."""
        return isinstance(self.encoder, OwnSpec) and self.featurizer is None and self.featurize is None

    def dataset(self, features: Features, labels: Ragged, names: Sequence[Label]) -> Dataset:
        return Dataset(features, labels, names, self.classes.ids(names))

    def _featurized(self, texts: Sequence[str]) -> Arrays:
        features = (self.featurize or elements.stack)(texts)
        if any(getattr(leaf, "shape", ())[:1] != (len(texts),) for leaf in jax.tree.leaves(features)):
            raise UsageError(f"featurize must return arrays with one row for each of the {len(texts)} texts")
        return Arrays(features)

    def of_corpus(self, rows: Corpus) -> Dataset:
        features = (
            self._featurized(rows.texts())
            if self.featurize is not None and rows.kind == "text"
            else self.encoder.features(self.cache, rows, self.featurizer)
        )
        return self.dataset(features, rows.labels, rows.names)

    def of_source(self, source: Path | GrainDataset, reading: Reading, role: str) -> Dataset:
        if is_path(source) or not self.raw:
            return self.of_corpus(read_corpus(self.cache, source, reading, role))
        return self.dataset(*elements.scan(self.cache, elements.checked(source), role))

    def of_values(self, values: Any, labels: Sequence[list[Label]]) -> Iterator[Dataset]:
        if self.featurize is not None or self.raw:
            names = Names()
            ids = Ragged.of(list(map(names, labels)), "int32")
            yield self.dataset(self._featurized(values), ids, names.labels)
            return
        for group in corpus.in_groups(elements.as_rows(zip(values, labels, strict=True))):
            yield self.of_corpus(Corpus.of(group, "the input"))

    def of_file(self, path: Path, reading: Reading, labelled: bool) -> Iterator[Dataset]:
        """One process streams the file. Several share one prepared copy, and each reads its part of that."""
        text = isinstance(self.featurizer, Vocabulary)
        if jax.process_count() > 1:
            if path == files.STDIN:
                raise UsageError("several processes cannot share standard input; name a file")
            yield self.of_corpus(corpus.from_files(self.cache, path, reading, labelled=labelled, text=text))
            return
        rows = formats.read(path, reading, labelled=labelled, text=text)
        for part in files.as_available(rows, 1024) if path == files.STDIN else [rows]:
            for group in corpus.in_groups(part):
                yield self.of_corpus(Corpus.of(group, str(path)))
