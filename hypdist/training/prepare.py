"""Reading and measuring the training rows, and what a run learns of them before its first step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from hypdist.data import class_texts, elements, spelling
from hypdist.data.batches import Dataset, Source
from hypdist.data.cache import Cache, digest
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus
from hypdist.data.decoding import usual_side
from hypdist.data.elements import GrainDataset
from hypdist.data.rows import Label, Reading
from hypdist.data.side_files import read_class_texts
from hypdist.encoders.custom.code import OwnCode
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.inputs import is_path, read_corpus
from hypdist.errors import UsageError
from hypdist.parts import Statistics
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding import peers


class TrainingRows(NamedTuple):
    content: Corpus | Source
    """Rows whose features are still to be made, or a Grain data set that goes to the encoder as it is."""
    classes: Classes
    """The run's classes. An update's include the earlier run's, and count that run's rows too."""
    digest: str
    """This and `features_digest` go into `DataSpec`, so that a run resumes only on the same rows."""
    features_digest: str | None = None

    @property
    def texts(self) -> Corpus | None:
        """The classes' texts, as a corpus with a row for each class."""
        return self.content.beside if isinstance(self.content, Corpus) else None

    @property
    def texts_digest(self) -> str | None:
        return None if self.texts is None else digest([self.texts.digest, self.classes.labels])

    @property
    def are_slow_to_read(self) -> bool:
        """Whether each batch is decoded, or made by the user's code, as training goes on."""
        return not isinstance(self.content, Corpus) or self.content.kind == "image"

    @property
    def statistics(self) -> Statistics:
        if not isinstance(corpus := self.content, Corpus):
            return Statistics(None, len(self.content))
        rows = int(np.count_nonzero(corpus.labels.lengths()))
        row_size = (
            usual_side(corpus.content) if corpus.kind == "image" else len(corpus.content.values) / len(corpus)
        )
        labels_per_row = len(corpus.labels.values) / max(rows, 1)
        return Statistics(corpus.kind, rows, row_size, labels_per_row=labels_per_row)


def read(
    cache: Cache,
    source: Path | GrainDataset,
    reading: Reading,
    own: OwnCode,
    given: int | Sequence[Label] | None,
    run: str,
    resumes: bool,
) -> TrainingRows:
    """Reads the training rows, and finds their classes unless the caller has `given` them.

    `run` is the location of the run's folder. What is read from a Grain data set is cached under it: a new
    run reads the data set again, and one that `resumes` reuses what the cache has.
    """
    key = ["elements of", run, peers.index(), own.kind]
    if not (resumes or is_path(source)):
        cache.forget(["rows", key])
    if own.kind == "own" and not is_path(source):
        rows = _raw_elements(Cache(cache.folder), source, given, reading, ["rows", key])
    elif given is not None:
        raise UsageError("classes= goes with a Grain data set and encoder=, without featurize=")
    else:
        corpus = read_corpus(cache, source, reading, "training", key)
        rows = TrainingRows(corpus, Classes.fit(corpus.names, corpus.labels), corpus.digest)
        # If no row has several labels, then one such as "a;b" may be a list whose separator was not given.
        single_labels = corpus.labels.lengths().max() == 1
        may_hide_lists = single_labels and not corpus.declared.numbered and corpus.kind != "image"
        spelling.refuse_doubtful(rows.classes, reading, corpus.source, may_hide_lists)
    if not (rows.classes.rows if isinstance(rows.content, Corpus) else len(rows.content)):
        raise UsageError(f"no row of {name_of(source)} has a label; name their column with --label-column")
    return rows


def with_texts(
    cache: Cache, rows: TrainingRows, path: Path | None, reading: Reading, run: str
) -> TrainingRows:
    """With the classes' texts: those of this file, and any that they have from an earlier run."""
    if not isinstance(corpus := rows.content, Corpus) or corpus.kind != "text":
        raise UsageError("class texts go through the encoder of the rows, so those must be texts too")
    classes = rows.classes
    if path:
        classes = class_texts.named(classes, read_class_texts(path, reading, classes), str(path))
    texts = class_texts.as_corpus(cache, classes, path.absolute() if path else run)
    return rows._replace(content=dataclasses.replace(corpus, beside=texts), classes=classes)


def name_of(source: Path | GrainDataset) -> str:
    return str(source) if is_path(source) else elements.SOURCE


def _raw_elements(
    cache: Cache, source: GrainDataset, given: int | Sequence[Label] | None, reading: Reading, key: object
) -> TrainingRows:
    """The rows of a Grain data set whose elements go to the user's encoder as they are.

    With `given` classes the data set is not read through, so its digest has only its length and the classes.
    """
    dataset = elements.checked(source)
    if given is not None:
        classes = Classes(range(given) if isinstance(given, int) else elements.as_labels(list(given)))
        if not hasattr(dataset, "__getitem__") or (classes.ids(classes.labels) != range(len(classes))).any():
            raise UsageError("classes= needs a MapDataset, and labels without repeats")
        outline = digest([len(dataset), classes.labels])
        return TrainingRows(
            elements.Elements(dataset, classes), classes, outline, elements.features_digest(dataset)
        )
    features, labels, names = elements.scan(cache, dataset, reading, key)
    classes = Classes.fit(names, labels)
    labelled = Dataset(features, labels, names, classes.ids(names)).labelled()
    return TrainingRows(
        labelled, classes, elements.labels_digest(labels, names), elements.features_digest(dataset)
    )


def featurizer_for(
    cache: Cache, rows: TrainingRows, spec: RunSpec, saved: Record | None, parent: Record | None
) -> Featurizer | None:
    """The run's featurizer: the saved one, the parent's (adjusted or extended), or one fitted to the rows."""
    if saved:
        return saved.featurizer
    model, encoder = spec.model, spec.model.encoder
    earlier = parent.featurizer if parent and type(parent.spec.model.encoder) is type(encoder) else None
    if earlier and not encoder.refits(earlier):
        earlier = encoder.adjusted(earlier)
        return earlier.for_range_of(rows.content) if isinstance(rows.content, Corpus) else earlier
    if not isinstance(rows.content, Corpus):
        return None
    if earlier and spec.data.is_update:
        return encoder.extended(cache, rows.content, earlier)
    fitted = encoder.fit(cache, rows.content)
    fitted = encoder.reordered(model.site(fitted))  # A sharded table wants its features in another order.
    return fitted and fitted.for_range_of(rows.content)


def require_room(classes: int, spec: RunSpec) -> None:
    """Raises if a head of this many classes, with Adam's two moments if it has them, cannot fit in memory.

    A wrong class count in a file's header should end in a message, and not in the out-of-memory killer.
    """
    head, copies = spec.model.head, 3 if spec.optimizer.optimizer == "adam" else 1
    needed = jnp.dtype(head.table_dtype).itemsize * classes * head.dim * copies
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    room = limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()
    if needed > room:
        raise UsageError(
            f"{classes:,} classes at dim {head.dim} need {needed / 2**30:,.0f} GiB, and there are "
            f"{room / 2**30:,.0f}; lower --dim, try --optimizer adagrad, or see hypdist plan"
        )
