"""From files, Grain data sets and Python values to the data sets that a model takes."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hypdist.choices import RowKind
from hypdist.data import corpus, elements, files, formats, spelling, values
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


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def read_corpus(
    cache: Cache, source: Path | GrainDataset, reading: Reading, role: str, key: object = None
) -> Corpus:
    """Reads files, or a Grain data set of texts or vectors, through the cache.

    A Grain data set has no path to be found by, so its cache entry is reused only if the caller gives a
    `key`. Otherwise the entry is named after its `role`, such as "training".
    """
    if is_path(source):
        return corpus.from_files(cache, Path(source), reading)
    dataset = elements.checked(source)

    def rows() -> Iterator[Row]:
        # Grain hands each element between threads, which takes far longer than reading a list.
        examples = source if isinstance(source, list | tuple) else dataset
        yield from elements.as_rows(elements.understood(map(elements.split, examples), reading))

    # The stamp tells the cache whether its entry is still current. With None, the entry is made anew.
    # The new `Cache` has no team, so this process reads the whole data set itself.
    stamp = key and elements.outline(dataset)
    return corpus.from_rows(Cache(cache.folder), rows(), elements.SOURCE, key if stamp else role, stamp)


def shared_cache(folder: Path | None, sources: Sequence[Path | GrainDataset | None]) -> Cache:
    """For reading these sources along with the other processes that have the very same files."""
    paths = [Path(source) for source in sources if source is not None and is_path(source)]
    for path in paths:
        _require_readable_by_all(path)
    stamps = [(path.absolute(), file_stamps(formats.sources_of(path))) for path in paths]
    return Cache(folder).with_peers(stamps)


def _require_readable_by_all(path: Path) -> None:
    if peers.count() > 1 and path == files.STDIN:
        raise UsageError("several processes cannot share standard input; name a file")


class FilePart(NamedTuple):
    """Some rows of a file, in order."""

    rows: list[Row]
    dataset: Dataset | None
    """Of those that are not blank, if there are any."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Makes data sets for one model."""

    encoder: EncoderSpec
    classes: Classes
    featurizer: Featurizer | None
    featurize: Featurize | None
    """The user's own function from texts to arrays, which takes the place of a `featurizer`."""
    cache: Cache
    exclude_own_class: bool
    """Whether a row leaves out its own classes: those whose class text is the row's text."""
    reading: Reading
    """How its files are read, and its labels matched."""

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
        """`labels` holds indices into `names`. The rows' `texts` are read only to find their own classes."""
        excluded = self.classes.called(texts) if self.exclude_own_class else None
        has_own = None if excluded is None else excluded.lengths() > 0
        return Dataset(features, labels, names, self.classes.ids(names), None, fingerprint, excluded, has_own)

    @property
    def _reading(self) -> Reading:
        """`reading`, with the kind of row and the numeric columns that the model takes."""
        takes = "text" if self.takes_texts else self._takes
        return dataclasses.replace(self.reading, feature_columns=self._columns or (), takes=takes)

    @property
    def _columns(self) -> Sequence[str] | None:
        return self.featurizer.column_names if self.featurizer else self.reading.feature_columns

    @property
    def _takes(self) -> RowKind | None:
        return self.featurizer.takes if self.featurizer else None

    @property
    def takes_texts(self) -> bool:
        return self._takes == "text" or self.featurize is not None

    def _names(self, rows: Corpus) -> Sequence[Label]:
        """The labels of these rows, as the classes spell them."""
        classes, names = self.classes, rows.names
        # A `numbered` format, such as LIBSVM, writes its labels as numbers. `names` is a range if a header
        # or the width of a label matrix gave only their count.
        if not rows.declared.numbered:
            if isinstance(names, range):
                return classes.of_columns(len(names), rows.source)
            return spelling.matched(names, classes, self.reading, rows.source)
        if not isinstance(names, range):  # An unknown label takes a class of the same value, as +1 does 1.
            return [
                next(iter(classes.lookalikes(name)), name) if known < 0 else name
                for name, known in zip(names, classes.ids(names), strict=True)
            ]
        if isinstance(classes.labels, range) and len(names) != len(classes):
            self._doubt_header(rows, f"{len(names)} labels, and training had {len(classes)}")
        return names

    def _doubt_header(self, rows: Corpus, counts: str) -> None:
        self.reading.doubt(
            f"{rows.source}, line 1: the header counts {counts}, so the two files may number them "
            "differently; if they do not, give this header the same counts"
        )

    def _featurized(self, texts: Sequence[str]) -> Arrays:
        features = (self.featurize or elements.stack)(texts)
        if any(getattr(leaf, "shape", ())[:1] != (len(texts),) for leaf in jax.tree.leaves(features)):
            raise UsageError(f"featurize must return arrays with one row for each of the {len(texts)} texts")
        if peers.count() > 1:
            # Catches a `featurize` that differs between processes, as one that uses Python's hash() does.
            # The last bits of floats may differ harmlessly, so of those we compare only which are zero.
            heads = (np.asarray(leaf[:1000]) for leaf in jax.tree.leaves(features))
            exact = b"".join((head if head.dtype.kind in "iu" else head != 0).tobytes() for head in heads)
            peers.require_same({"the checksum of the features that they make": zlib.crc32(exact)})
        return Arrays(features)

    def of_corpus(self, rows: Corpus, role: str = "input") -> Dataset:
        """The data set of rows that are already read. `role` is what an error calls them."""
        fingerprint = rows.fingerprint() if rows.digest or peers.count() > 1 else ""
        peers.require_same({f"the {role} rows or their order": fingerprint})
        texts = (text for chunk in rows.chunks("finding own classes") for text in chunk.texts())
        return self.dataset(self.features(rows), rows.labels, self._names(rows), fingerprint, texts)

    def features(self, rows: Corpus) -> Features:
        if rows.kind == "image" and self._takes != "image":
            raise UsageError(f"{rows.source} holds images, which this run's encoder does not take")
        found = rows.declared.width
        expected = self.featurizer.input_width if self.featurizer else None
        if rows.declared.numbered and found and expected and found != expected:
            self._doubt_header(rows, f"{found} features, and training had {expected}")
        if self.featurize is not None and rows.kind == "text":
            return self._featurized(rows.texts())
        return self.encoder.features(self.cache, rows, self.featurizer)

    def of_source(self, source: Path | GrainDataset, role: str) -> Dataset:
        if is_path(source) or not self.raw:
            return self.of_corpus(read_corpus(self.cache, source, self._reading, role), role)
        features, labels, names = elements.scan(self.cache, elements.checked(source), self.reading)
        fingerprint = f"labels with the digest {elements.labels_digest(labels, names)[:12]}"
        peers.require_same({f"the {role} rows": fingerprint})
        names = spelling.matched(names, self.classes, self.reading, elements.SOURCE)
        return self.dataset(features, labels, names, fingerprint)

    def of_values(self, given: Any, labels: Sequence[list[Label]]) -> Iterator[Dataset]:
        """The data sets of examples given in Python. Those that a file could hold come in groups."""
        peers.require_same({"the count of examples": len(labels)})
        given = values.examples(given, self._columns)
        features = self.encoder.features_of_values(given, self.featurizer)
        if features is None and (self.featurize is not None or self.raw):
            features = self._featurized(given)
        if features is not None:
            names = Names()
            ids = Ragged.of(list(map(names, labels)), "int32")
            peers.require_same({"the labels' digest": elements.labels_digest(ids, names.labels)[:12]})
            spelled = spelling.matched(names.labels, self.classes, self.reading, values.SOURCE)
            yield self.dataset(features, ids, spelled, "", given)
            return
        for group in corpus.in_groups(elements.as_rows(zip(given, labels, strict=True))):
            yield self.of_corpus(Corpus.of(group, values.SOURCE))

    def of_file(self, path: Path) -> Iterator[Dataset]:
        """Streams a file with labels, as one data set for each group of rows."""
        return (part.dataset for part in self.parts_of(path, labelled=True) if part.dataset is not None)

    def parts_of(self, path: Path, labelled: bool) -> Iterator[FilePart]:
        """Streams a file. With several processes, each reads all of it."""
        _require_readable_by_all(path)
        rows = formats.read(path, self._reading, labelled=labelled)
        # Standard input may pause, and the rows that have arrived should not wait for the rest.
        arrivals = files.as_available(rows, 1024) if path == files.STDIN else [rows]
        for arrived in arrivals:
            for group in corpus.in_groups(arrived):
                if not (filled := [row for row in group if row.content is not None]):
                    yield FilePart(group, None)
                    continue
                names = Names(filled[0].declared.numbered and not self.reading.exact_labels)
                yield FilePart(group, self.of_corpus(Corpus.of(filled, str(path), names)))
        # A process whose file is longer is making the same check in `of_corpus`, so all of them fail.
        peers.require_same({"the input rows or their order": "no more rows"})
