"""The classes of a run that goes on from an earlier one, and whether its rows are only an update."""

from __future__ import annotations

import dataclasses

import numpy as np

from hypdist.data import spelling
from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.corpus import Corpus
from hypdist.data.rows import Reading
from hypdist.runs.record import Record
from hypdist.training.prepare import TrainingRows

_FEW = 0.01
"""New rows may lack this share of the earlier classes and still count as a full training set."""


def with_earlier_classes(
    rows: TrainingRows, earlier: Record, reading: Reading, resumes: bool
) -> tuple[TrainingRows, int]:
    """Gives the rows with the run's classes, and `DataSpec.earlier_classes`, which is 0 except in an update.

    An update is a file of new and corrected rows: it lacks more than a few of the earlier classes, or has
    under half as many rows. It keeps all the earlier classes, and adds its new ones after them. Any other
    file is a full training set, and the run has that file's classes.

    For a run that `resumes`, `earlier` is that run itself.
    """
    if resumes:
        return _with_classes(rows, earlier.classes, reading), earlier.spec.data.earlier_classes
    old, new = earlier.classes, _spelled_as(rows.classes, earlier.classes, reading)
    assert new.counts is not None
    old_counts = np.ones(len(old), np.int64) if old.counts is None else old.counts
    positions = old.ids(new.labels)
    counts = np.zeros(len(old), np.int64)  # How many of the new rows each earlier class has.
    is_known = positions >= 0
    counts[positions[is_known]] = new.counts[is_known]
    lacking = np.count_nonzero((old_counts > 0) & (counts == 0))
    if lacking <= _FEW * np.count_nonzero(old_counts) and 2 * new.rows >= old.rows:
        # A full training set. A class keeps its earlier text if it has rows now, or never had any.
        kept = np.flatnonzero(old.has_text & ((counts > 0) | (old_counts == 0))).tolist()
        texts = {old.labels[index]: (old.texts or ())[index] for index in kept}
        return _with_classes(rows, new.with_texts(texts) if texts else new, reading), 0

    # An update. The classes that it adds have no text yet.
    added = [new.labels[index] for index in np.flatnonzero(~is_known).tolist()]
    labels = [*old.labels, *added] if added else old.labels
    if isinstance(old.labels, range) and isinstance(new.labels, range):
        labels = range(len(labels))
    classes = Classes(
        labels,
        np.concatenate([old_counts + counts, new.counts[~is_known]]),
        (old.rows or len(old)) + new.rows,
        old.texts and [*old.texts, *[""] * len(added)],
    )
    return _with_classes(rows, classes, reading), len(old)


def _spelled_as(new: Classes, old: Classes, reading: Reading) -> Classes:
    """`new`, with each label that `old` has too in `old`'s spelling and type. Merged labels add counts."""
    if isinstance(new.labels, range):
        return new
    assert new.counts is not None
    labels = spelling.matched(new.labels, old, reading, "the training data")
    counts: dict[str | int, int] = {}
    for label, index, count in zip(labels, old.ids(labels), new.counts, strict=True):
        label = label if index < 0 else old.labels[index]
        counts[label] = counts.get(label, 0) + count
    return Classes(list(counts), np.array(list(counts.values())), new.rows)


def _with_classes(rows: TrainingRows, classes: Classes, reading: Reading) -> TrainingRows:
    content = rows.content
    if isinstance(content, Corpus | Dataset) and not isinstance(content.names, range):
        names = spelling.matched(content.names, classes, reading, "the training data")
        content = dataclasses.replace(content, names=names)
    if isinstance(content, Dataset):
        content = dataclasses.replace(content, class_ids=classes.ids(content.names))
    return rows._replace(content=content, classes=classes)
