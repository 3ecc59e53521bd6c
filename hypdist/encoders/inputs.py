"""From files, Grain data sets and Python values to the data sets that a model takes."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hypdist.choices import RowKind
from hypdist.data import corpus, elements, files, formats, values
from hypdist.data.batches import Dataset
from hypdist.data.cache import Cache, file_stamps
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus, Names
from hypdist.data.elements import GrainDataset
from hypdist.data.features import Arrays, Features
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, Reading, Row
from hypdist.encoders.custom.code import Featurize
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.spec import EncoderSpec
from hypdist.errors import UsageError
from hypdist.sharding import peers
from hypdist.terminal import warn


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def read_corpus(
    cache: Cache, source: Path | GrainDataset, reading: Reading, role: str, key: object = None
) -> Corpus:
    """Files, or a Grain data set of texts or vectors, which the cache keeps only under a `key`."""
    if is_path(source):
        return corpus.from_files(cache, Path(source), reading)
    dataset = elements.checked(source)

    def rows() -> Iterator[Row]:
        yield from elements.as_rows(elements.understood(map(elements.split, dataset), reading.literal))

    # With no stamp the entry is made anew each time. This process alone reads the data set, with no peers.
    stamp = key and elements.outline(dataset)
    return corpus.from_rows(Cache(cache.folder), rows(), elements.SOURCE, key if stamp else role, stamp)


def shared_cache(folder: Path | None, sources: Sequence[Path | GrainDataset | None]) -> Cache:
    """For reading these sources along with the other processes that have the very same files."""
    paths = [Path(source) for source in sources if source is not None and is_path(source)]
    stamps = [(path.absolute(), file_stamps(formats.sources_of(path))) for path in paths]
    return Cache(folder).with_peers(stamps)


@dataclasses.dataclass(frozen=True)
class Inputs:
    encoder: EncoderSpec
    classes: Classes
    featurizer: Featurizer | None
    featurize: Featurize | None
    cache: Cache
    exclude_own_class: bool

    @property
    def raw(self) -> bool:
        """Whether examples go to the user's encoder as they are."""
        return bool(self.encoder.arguments) and self.featurizer is None and self.featurize is None

    def dataset(
        self,
        features: Features,
        labels: Ragged,
        names: Sequence[Label],
        fingerprint: str,
        texts: Iterable[str] = (),
    ) -> Dataset:
        excluded = self.classes.called(texts) if self.exclude_own_class else None
        return Dataset(features, labels, names, self.classes.ids(names), None, fingerprint, excluded)

    def _reading(self, reading: Reading) -> Reading:
        return dataclasses.replace(
            reading, feature_columns=self._columns or (), images=self._takes == "image"
        )

    @property
    def _columns(self) -> list[str] | None:
        return self.featurizer.column_names if self.featurizer else None

    @property
    def _takes(self) -> RowKind | None:
        return self.featurizer.takes if self.featurizer else None

    @property
    def takes_texts(self) -> bool:
        return self._takes == "text" or self.featurize is not None

    def _names(self, rows: Corpus) -> Sequence[Label]:
        """The labels of these rows, as the classes spell them."""
        classes, names = self.classes, rows.names
        if isinstance(names, range):
            if not rows.declared.numbered:
                return classes.of_columns(len(names), rows.source)
            if isinstance(classes.labels, range) and len(names) != len(classes):
                warn(
                    f"the header of {rows.source} counts {len(names)} labels, and training had "
                    f"{len(classes)}; the results mean something only if both files number them alike"
                )
            return names
        names, told = list(names), False
        for index in np.flatnonzero(classes.ids(names) < 0):
            if (known := classes.lookalike(name := names[index])) is None:
                continue
            if rows.declared.numbered or (rows.kind != "text" and isinstance(name, int)):
                names[index] = known
            elif not told:
                told = True
                warn(
                    f"{rows.source} has the label {name}, and training had {known}. They are written "
                    "differently, so they are two classes; if they are one, write them alike"
                )
        return names

    def _featurized(self, texts: Sequence[str]) -> Arrays:
        features = (self.featurize or elements.stack)(texts)
        if any(getattr(leaf, "shape", ())[:1] != (len(texts),) for leaf in jax.tree.leaves(features)):
            raise UsageError(f"featurize must return arrays with one row for each of the {len(texts)} texts")
        if peers.count() > 1:  # Python's hash() differs between processes. The last bits of floats may too.
            heads = (np.asarray(leaf[:1000]) for leaf in jax.tree.leaves(features))
            exact = b"".join((head if head.dtype.kind in "iu" else head != 0).tobytes() for head in heads)
            peers.require_same({"the checksum of the features that they make": zlib.crc32(exact)})
        return Arrays(features)

    def of_corpus(self, rows: Corpus, role: str = "input") -> Dataset:
        fingerprint = rows.fingerprint() if rows.digest or peers.count() > 1 else ""
        peers.require_same({f"the {role} rows or their order": fingerprint})
        texts = (text for chunk in rows.chunks("finding own classes") for text in chunk.texts())
        return self.dataset(self.features(rows), rows.labels, self._names(rows), fingerprint, texts)

    def features(self, rows: Corpus) -> Features:
        if rows.kind == "image" and self._takes != "image":
            raise UsageError(f"{rows.source} holds images, which this run's encoder does not take")
        if self.featurize is not None and rows.kind == "text":
            return self._featurized(rows.texts())
        return self.encoder.features(self.cache, rows, self.featurizer)

    def of_source(self, source: Path | GrainDataset, reading: Reading, role: str) -> Dataset:
        if is_path(source) or not self.raw:
            return self.of_corpus(read_corpus(self.cache, source, self._reading(reading), role), role)
        features, labels, names = elements.scan(self.cache, elements.checked(source), reading.literal)
        fingerprint = f"labels with the digest {elements.labels_digest(labels, names)[:12]}"
        peers.require_same({f"the {role} rows": fingerprint})
        return self.dataset(features, labels, names, fingerprint)

    def of_values(self, given: Any, labels: Sequence[list[Label]]) -> Iterator[Dataset]:
        peers.require_same({"the count of examples": len(labels)})
        given = values.examples(given, self._columns)
        features = self.encoder.features_of_values(given, self.featurizer)
        if features is None and (self.featurize is not None or self.raw):
            features = self._featurized(given)
        if features is not None:
            names = Names()
            ids = Ragged.of(list(map(names, labels)), "int32")
            peers.require_same({"the labels' digest": elements.labels_digest(ids, names.labels)[:12]})
            yield self.dataset(features, ids, names.labels, "", given)
            return
        for group in corpus.in_groups(elements.as_rows(zip(given, labels, strict=True))):
            yield self.of_corpus(Corpus.of(group, values.SOURCE))

    def of_file(self, path: Path, reading: Reading, labelled: bool) -> Iterator[Dataset]:
        """One process streams the file. Several share one prepared copy, and each reads its part of that."""
        text, reading = self._takes == "text", self._reading(reading)
        if peers.count() > 1:
            if path == files.STDIN:
                raise UsageError("several processes cannot share standard input; name a file")
            shared = dataclasses.replace(self, cache=shared_cache(self.cache.folder, [path]))
            dataset = shared.of_corpus(
                corpus.from_files(shared.cache, path, reading, labelled=labelled, text=text)
            )
            named = not labelled and (reading.id_column or reading.images)
            known = (
                [row.id for row in formats.read(path, reading, labelled=False, text=text)] if named else None
            )
            yield dataclasses.replace(dataset, ids=known)
            return
        rows = formats.read(path, reading, labelled=labelled, text=text)
        for part in files.as_available(rows, 1024) if path == files.STDIN else [rows]:
            for group in corpus.in_groups(part):
                names = Names(group[0].declared.numbered and not reading.literal)
                known = [row.id for row in group] if reading.id_column or reading.images else None
                yield dataclasses.replace(self.of_corpus(Corpus.of(group, str(path), names)), ids=known)
