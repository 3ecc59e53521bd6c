"""From a config to a run's record and its data. Nothing here writes to the run folder."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from hypdist.data import elements, featurizers
from hypdist.data.batches import Dataset, Source, batches_per_epoch
from hypdist.data.cache import Cache, digest
from hypdist.data.classes import Classes
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Label, Reading
from hypdist.errors import UsageError
from hypdist.training import defaults
from hypdist.training.config import Config, values_of
from hypdist.training.inputs import Featurize, Inputs, is_path, read_corpus
from hypdist.training.record import Record
from hypdist.training.run_folder import RunFolder


class Prepared(NamedTuple):
    record: Record
    inputs: Inputs
    train: Source
    valid: Dataset | None


def prepare(
    config: Config,
    saved: Record | None = None,
    own_encoder: bool = False,
    featurize: Featurize | None = None,
    given: int | Sequence[Label] | None = None,
    meanwhile: Callable[[Record], None] = lambda _: None,
) -> Prepared:
    """`saved` is the run that resumes, and `given` the classes, if the caller named them.

    `meanwhile` gets the record as soon as it is known, before the features are made.
    """
    cache, reading = Cache(config.cache), Reading(**values_of(Reading, config))
    raw = own_encoder and featurize is None and not is_path(config.train)
    if given is not None and not raw:
        raise UsageError("classes= goes with a Grain data set and encoder=, without featurize=")
    hierarchy = Hierarchy.read(config.hierarchy) if config.hierarchy else saved.hierarchy if saved else None
    parent = RunFolder(config.init_from).read() if config.init_from and not saved else None

    train: Any
    if raw:
        corpus, (train, classes, data_digest) = None, _raw_elements(cache, config.train, given)
    else:
        corpus = read_corpus(cache, config.train, reading, "train")
        classes, data_digest = Classes.fit(corpus.names, corpus.labels), corpus.digest
    rows = len(train) if corpus is None else classes.rows
    if not rows:
        raise UsageError(f"no row of {config.train} has a label; name their column with --label-column")

    chosen = defaults.left_open(config)
    names = {name: elements.SOURCE for name in ("train", "valid") if not is_path(getattr(config, name) or "")}
    resolved = defaults.resolve(
        config, None if own_encoder else corpus, rows, saved, parent, jax.default_backend()
    )
    resolved = dataclasses.replace(resolved, **names)  # type: ignore[arg-type]
    resolved.check()
    _require_room(len(classes), resolved)

    featurizer = None
    if corpus is not None and featurize is None and not (own_encoder and corpus.kind == "dense"):
        # An earlier run's features stay where its weights cannot be matched to others by name.
        keeps = parent and parent.featurizer and (own_encoder or parent.featurizer.centred)
        earlier = saved or (parent if keeps else None)
        featurizer = (earlier and earlier.featurizer) or featurizers.fit(
            cache,
            corpus,
            resolved.ngrams,
            resolved.char_ngrams,
            resolved.max_features,
            resolved.opening_words,
        )
    record = Record(
        resolved,
        classes,
        featurizer,
        own_encoder,
        data_digest,
        resolved.total_steps(batches_per_epoch(rows, resolved.batch_size)),
        chosen,
        hierarchy,
        own_featurize=featurize is not None,
        padded_bags=saved is not None and saved.padded_bags,
    )
    folder = RunFolder(config.out)
    if saved and (changes := record.differences(saved, folder.latest_step())):
        raise UsageError(
            f"{folder.path} holds a run with {'; '.join(changes)}. Repeat its settings to resume, "
            "or choose another --out"
        )
    meanwhile(record)
    inputs = Inputs(classes, featurizer, featurize, record.packed, cache)
    if corpus is not None:
        train = inputs.of_corpus(corpus).labelled()
    valid = None if config.valid is None else inputs.of_source(config.valid, reading, "valid")
    if valid is not None and not len(valid.labelled()):
        raise UsageError(f"no row of {resolved.valid} has a label")
    return Prepared(record, inputs, train, valid)


def _require_room(classes: int, config: Config) -> None:
    """A wrong count in a header should end in a message, and not in the system's out-of-memory killer."""
    needed = (
        jnp.dtype(config.table_dtype).itemsize
        * classes
        * config.dim
        * (3 if config.optimizer == "adam" else 1)
    )
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    room = limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()
    if needed > room:
        raise UsageError(
            f"{classes:,} classes at dim {config.dim} need {needed / 2**30:,.0f} GiB, and there are "
            f"{room / 2**30:,.0f}; lower --dim, try --optimizer adagrad, or see hypdist plan"
        )


def _raw_elements(
    cache: Cache, source: Any, given: int | Sequence[Label] | None
) -> tuple[Source, Classes, str]:
    """A Grain data set for the user's own encoder. Its features may be random, so its digest is of labels."""
    dataset = elements.checked(source)
    if given is not None:
        classes = Classes(range(given) if isinstance(given, int) else elements.as_labels(list(given)))
        if not hasattr(dataset, "__getitem__") or (classes.ids(classes.labels) != range(len(classes))).any():
            raise UsageError("classes= needs a MapDataset, and labels without repeats")
        return elements.Elements(dataset, classes), classes, digest([len(dataset), classes.labels])
    features, labels, names = elements.scan(cache, dataset, "train")
    classes = Classes.fit(names, labels)
    content = hashlib.sha256(labels.values.tobytes() + labels.starts.tobytes()).hexdigest()
    return Dataset(features, labels, names, classes.ids(names)).labelled(), classes, digest([names, content])
