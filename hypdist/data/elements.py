"""Examples that come as Python values: a Grain data set's elements, or the arguments of `predict`."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hypdist.data.batches import Batch
from hypdist.data.cache import Append, Cache
from hypdist.data.classes import Classes
from hypdist.data.corpus import Names
from hypdist.data.features import Arrays, EncoderInput, Features
from hypdist.data.formats.records import checked_label
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, Row, Sparse
from hypdist.errors import UsageError
from hypdist.sharding.processes import Share

SOURCE = "the data set"

GrainDataset = Any
"""A `MapDataset` or an `IterDataset`, or any other collection of examples."""

Example = tuple[EncoderInput, list[Label]]


def as_labels(value: object) -> list[Label]:
    """One label, several, or None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple | set) else [] if value is None else [value]
    return [checked_label(one.item() if hasattr(one, "item") else one, SOURCE) for one in values]


def split(element: object) -> Example:
    """An element's features and labels."""
    if isinstance(element, Mapping):
        for key in ("label", "labels", "y"):
            if key in element:
                rest = {name: value for name, value in element.items() if name != key}
                return next(iter(rest.values())) if len(rest) == 1 else rest, as_labels(element[key])
    elif isinstance(element, tuple | list) and len(element) == 2:
        return element[0], as_labels(element[1])
    raise UsageError(f"an element must be (features, label), or a dict with a 'label', not {element!r:.80}")


def as_rows(examples: Iterable[Example]) -> Iterator[Row]:
    """For hypdist's own encoders: each content is a text, a vector, or a row of a SciPy sparse matrix."""
    shapes = set()
    for content, labels in examples:
        if hasattr(content, "tocoo"):
            entries = content.tocoo()
            content = Sparse(entries.col.astype(np.int32), entries.data.astype(np.float32))
        elif not isinstance(content, str):
            content = np.asarray(content)
            if content.ndim != 1 or content.dtype.kind not in "fiub":
                raise UsageError(
                    f"expected a text or a vector, not {content.dtype} of shape {content.shape}; "
                    "other features need your own encoder="
                )
            content = content.astype(np.float32)
        shapes.add(content.shape if isinstance(content, np.ndarray) else isinstance(content, str))
        if len(shapes) > 1:
            raise UsageError("the examples must be all texts, or all vectors of one length")
        numbers = content.values if isinstance(content, Sparse) else content
        if not isinstance(numbers, str) and not np.isfinite(numbers).all():
            raise UsageError("a feature is not finite")
        yield Row(labels, content)


def stack(features: Sequence[object]) -> EncoderInput:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *features, is_leaf=lambda x: isinstance(x, list))


def checked(dataset: GrainDataset) -> GrainDataset:
    """A Grain `MapDataset` or `IterDataset`, from either or from any random-access source."""
    import grain

    if hasattr(dataset, "__getitem__") and not isinstance(dataset, grain.MapDataset):
        dataset = grain.MapDataset.source(dataset)
    if isinstance(dataset, grain.MapDataset) and len(dataset) in (0, sys.maxsize):
        raise UsageError("the data set must be one pass over some examples; the trainer does the repeating")
    return dataset


@dataclasses.dataclass(frozen=True)
class Elements:
    """A `MapDataset`, read as it is needed. Each epoch has new seeds for its random transformations."""

    dataset: GrainDataset
    classes: Classes | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def _examples(self, rows: np.ndarray, epoch: int) -> list[Example]:
        repeated = self.dataset.repeat()
        elements = [repeated[epoch * len(self) + row] for row in rows.tolist()]
        if any(element is None for element in elements):
            raise UsageError("the data set filters out some elements; pass its to_iter_dataset() instead")
        return list(map(split, elements))

    def for_batches(self, batches: Sequence[np.ndarray]) -> Elements:
        return self

    def read(self, rows: np.ndarray, size: int, share: Share, epoch: int = 0) -> EncoderInput:
        return stack([features for features, _ in self._examples(share.of(np.resize(rows, size)), epoch)])

    def batch(self, indices: np.ndarray, size: int, share: Share, epoch: int = 0) -> Batch:
        """For classes that were given, so that the labels have not been read before."""
        assert self.classes is not None
        features, labels = zip(*self._examples(share.of(np.resize(indices, size)), epoch), strict=True)
        for given in labels:
            if len(given) != 1 or self.classes.ids(given)[0] < 0:
                raise UsageError(f"with classes=, each element needs one label from among them, not {given}")
        ids = self.classes.ids([label for (label,) in labels])
        return Batch(stack(features), np.where(share.of(np.arange(size)) < len(indices), ids, -1)[:, None])


def scan(cache: Cache, dataset: GrainDataset, role: str) -> tuple[Features, Ragged, list[Label]]:
    """Reads a data set once, for its labels. Features that have no random access are written to the cache."""
    names = Names()
    labels: list[list[int]] = []
    examples = map(split, dataset)
    structure = None

    def spool(append: Append) -> None:
        nonlocal structure
        while group := list(itertools.islice(examples, 256)):
            labels.extend(names(given) for _, given in group)
            leaves, structure = jax.tree.flatten(stack([features for features, _ in group]))
            append(**{str(index): leaf for index, leaf in enumerate(leaves)})
        if not labels:
            raise UsageError(f"{SOURCE} has no rows")

    if hasattr(dataset, "__getitem__"):
        labels.extend(names(given) for _, given in examples)
        if len(labels) == len(dataset):
            return Elements(dataset), Ragged.of(labels, np.int32), names.labels
        return scan(cache, dataset.to_iter_dataset(), role)  # It filters.
    arrays, _ = cache.get(["elements", role], None, spool)
    assert structure is not None
    return Arrays(jax.tree.unflatten(structure, arrays.values())), Ragged.of(labels, np.int32), names.labels
