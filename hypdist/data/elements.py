"""Examples that come as Python values: a Grain data set's elements, or the arguments of `predict`."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hypdist.data.batches import Batch
from hypdist.data.cache import Append, Cache, Piece, digest
from hypdist.data.classes import Classes
from hypdist.data.corpus import Names
from hypdist.data.features import Arrays, EncoderInput, Features
from hypdist.data.labels import SAMPLE, marked, matrix_width, normalised, typed_labels, without_padding
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Declared, Label, Reading, Row, Sparse
from hypdist.errors import UsageError
from hypdist.sharding.processes import BatchShare
from hypdist.terminal import warn

SOURCE = "the data set"

_PROBES = 64

GrainDataset = Any
"""A `MapDataset` or an `IterDataset`, or any other collection of examples."""

Example = tuple[EncoderInput, list[Label]]


def as_labels(value: object) -> list[Label]:
    return typed_labels(value, SOURCE)


def split(element: object) -> Example:
    """An element's features and labels, from a pair or from a dict with the key label, labels or y.

    A dict's features are its other entries, or the bare value if there is only one.
    """
    if isinstance(element, Mapping):
        for key in ("label", "labels", "y"):
            if key in element:
                rest = {name: value for name, value in element.items() if name != key}
                return next(iter(rest.values())) if len(rest) == 1 else rest, as_labels(element[key])
    elif isinstance(element, tuple | list) and len(element) == 2:
        return element[0], as_labels(element[1])
    raise UsageError(f"an element must be (features, label), or a dict with a 'label', not {element!r:.80}")


def understood(examples: Iterable[Example], reading: Reading) -> Iterator[Example]:
    """The examples with plain lists of labels.

    If the first examples' labels are rows of a 0/1 matrix, each row becomes the numbers of its set columns.
    Otherwise the −1s that pad a list are dropped. `reading.exact_labels` turns both off.
    """
    ahead, examples = itertools.tee(examples)
    sample = (labels for _, labels in itertools.islice(ahead, SAMPLE) if labels)
    width = None if reading.exact_labels else matrix_width(sample, SOURCE)
    del ahead, sample  # Or `tee` would keep every example.
    for features, labels in examples:
        if width:
            labels = marked(labels, width, SOURCE)
        elif not reading.exact_labels:
            labels = without_padding(labels)
        yield features, labels if reading.vetted else normalised(labels)


def as_rows(examples: Iterable[Example]) -> Iterator[Row]:
    """For hypdist's own encoders: each content is a text, a vector, or a row of a SciPy sparse matrix."""
    shapes = set()
    for content, labels in examples:
        declared = Declared()
        if hasattr(content, "tocoo"):
            entries, declared = content.tocoo(), Declared(content.shape[-1])
            content = Sparse(entries.col.astype(np.int32), entries.data.astype(np.float32))
        elif not isinstance(content, str):
            content = np.asarray(content)
            if content.ndim != 1 or content.dtype.kind not in "fiub":
                raise UsageError(
                    f"expected a text or a vector, not {content.dtype} of shape {content.shape}; "
                    "other features need your own encoder="
                )
            content = content.astype(np.float32)
        shapes.add(content.shape if isinstance(content, np.ndarray) else (type(content) is Sparse, declared))
        if len(shapes) > 1:
            raise UsageError("the examples must be all texts, or all vectors of one length")
        numbers = content.values if isinstance(content, Sparse) else content
        if not isinstance(numbers, str) and not np.isfinite(numbers).all():
            raise UsageError("a feature is not finite")
        yield Row(labels, content, None, declared)


def stack(features: Sequence[object]) -> EncoderInput:
    try:
        return jax.tree.map(
            lambda *leaves: np.stack(leaves), *features, is_leaf=lambda x: isinstance(x, list)
        )
    except ValueError as error:
        raise UsageError(f"the examples must all have one shape and type ({error}); pad them") from None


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
    """The user's `classes=` argument. With it there is no `scan`, so no element may be filtered out."""
    positions: np.ndarray | None = None
    """The index of each element that passed the data set's filters during `scan`. None if not scanned."""
    hashes: np.ndarray | None = None
    """The hash of each such element's labels during `scan`."""

    def __len__(self) -> int:
        return len(self.dataset)

    def _examples(self, rows: np.ndarray, epoch: int) -> list[Example]:
        """These rows as of this epoch.

        After a `scan`, one that is now filtered out, or has other labels, is taken from the first epoch.
        """
        repeated = self.dataset.repeat()
        if self.positions is None or self.hashes is None:
            elements = [repeated[epoch * len(self) + row] for row in rows.tolist()]
            if any(element is None for element in elements):
                raise UsageError("the data set filters out some elements; leave out classes=")
            return list(map(split, elements))
        examples = []
        for position, expected in zip(self.positions[rows].tolist(), self.hashes[rows].tolist(), strict=True):
            element = repeated[epoch * len(self) + position]
            example = None if element is None else split(element)
            if example and _hash(example[1]) != expected:
                warn(
                    f"{SOURCE} changes its order or its labels between epochs, so its first epoch is "
                    "repeated; leave the shuffling to the trainer"
                )
                example = None
            if example is None:
                example = split(first) if (first := self.dataset[position]) is not None else None
                if example is None or _hash(example[1]) != expected:
                    raise UsageError(f"element {position} of {SOURCE} is not what it was when the run began")
            examples.append(example)
        return examples

    def for_batches(self, batches: Sequence[np.ndarray]) -> Elements:
        return self

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> EncoderInput:
        return stack([features for features, _ in self._examples(share.of(np.resize(rows, size)), epoch)])

    def batch(self, indices: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Batch:
        """For classes that were given, so that the labels have not been read before."""
        assert self.classes is not None
        features, labels = zip(*self._examples(share.of(np.resize(indices, size)), epoch), strict=True)
        labels = tuple(map(normalised, labels))
        for given in labels:
            if len(given) != 1 or self.classes.ids(given)[0] < 0:
                raise UsageError(f"with classes=, each element needs one label from among them, not {given}")
        ids = self.classes.ids([label for (label,) in labels])
        return Batch(stack(features), np.where(share.of(np.arange(size)) < len(indices), ids, -1)[:, None])


def labels_digest(labels: Ragged, names: Sequence[Label]) -> str:
    """Identifies a Grain data set by its labels alone, since its features may be random."""
    return digest([names, hashlib.sha256(labels.values.tobytes() + labels.starts.tobytes()).hexdigest()])


def _hash(labels: list[Label]) -> int:
    return zlib.crc32(repr(labels).encode())  # Python's own differs between processes.


def _probes(dataset: GrainDataset) -> list[Example | None]:
    """Some examples from all over a `MapDataset`. None for one that a filter drops."""
    positions = np.unique(np.linspace(0, len(dataset) - 1, _PROBES, dtype=int)).tolist()
    return [None if element is None else split(element) for element in map(dataset.__getitem__, positions)]


def features_digest(dataset: GrainDataset) -> str | None:
    """A digest of some elements' features. None if two readings differ, as with random augmentation."""

    def sketch(leaf: object) -> object:
        if isinstance(leaf, str | bytes):
            return repr(leaf)
        values = np.asarray(leaf.data if hasattr(leaf, "tocoo") else leaf).ravel()  # type: ignore[attr-defined]
        if values.dtype.kind in "iub":
            return zlib.crc32(np.ascontiguousarray(values, np.int64).data)
        # Floats are compared roughly, as their last bits may differ on the machine that resumes.
        parts = np.array_split(values, 4) if values.dtype.kind == "f" else []
        return [f"{np.abs(part).sum(dtype=np.float64):.2g}" for part in parts]

    def once() -> str:
        if not hasattr(dataset, "__getitem__"):
            examples: Iterable[Example | None] = map(split, itertools.islice(dataset, _PROBES))
        else:
            examples = _probes(dataset)
        return digest([example and list(map(sketch, jax.tree.leaves(example[0]))) for example in examples])

    return found if (found := once()) == once() else None


def outline(dataset: GrainDataset) -> object:
    """A cache stamp for a large `MapDataset`: its length, and some elements' labels and features.

    None for any other data set, which is then scanned every time.
    """
    import grain

    if not isinstance(dataset, grain.MapDataset) or len(dataset) <= 4 * _PROBES:
        return None
    return len(dataset), [example and example[1] for example in _probes(dataset)], features_digest(dataset)


def scan(
    cache: Cache, dataset: GrainDataset, reading: Reading, key: object = None
) -> tuple[Features, Ragged, list[Label]]:
    """Reads a data set once, for its labels. Features that have no random access are written to the cache.

    Returns the features, each row's labels as indices into the names, and the names. With a `key`, the scan
    of a large `MapDataset` stays in the cache, so that a resumed run need not repeat it.
    """
    names = Names()
    structure: Any = None
    labels: list[list[int]] = []
    found: list[tuple[int, int]] = []

    def passing() -> Iterator[Example]:
        """The labels of each element that passes the filters. Its position and hash go into `found`."""
        for position, element in dataset.map_with_index(lambda *pair: pair):
            found.append((position, _hash(given := split(element)[1])))
            yield None, given

    def spool(append: Append, _: Iterable[Piece]) -> None:
        """Without random access, the features themselves are stored."""
        nonlocal structure
        examples = understood(map(split, dataset), reading)
        while group := list(itertools.islice(examples, 256)):
            labels.extend(names(given) for _, given in group)
            leaves, shape = jax.tree.flatten(stack([features for features, _ in group]))
            if (structure := structure or shape) != shape:
                raise UsageError(
                    f"the examples must all have one shape and type, not {structure} and {shape}"
                )
            append(**{str(index): leaf for index, leaf in enumerate(leaves)})

    def index(append: Append, _: Iterable[Piece]) -> list[Label]:
        """With random access, only the labels, positions and hashes are stored."""
        labels.extend(names(given) for _, given in understood(passing(), reading))
        append(found=np.array(found, np.int64).reshape(-1, 2), **vars(Ragged.of(labels, np.int32)))
        return names.labels

    features: Features
    if hasattr(dataset, "__getitem__"):
        stamp = key and outline(dataset)  # With a stamp of None, the cache keeps nothing.
        arrays, known = cache.get(key or "elements", stamp, index)
        positions, hashes = arrays.pop("found").T
        features = Elements(dataset, None, positions, hashes)
        rows = Ragged(**arrays)
    else:
        arrays, known = cache.get("elements", None, spool)[0], names.labels
        features = Arrays(jax.tree.unflatten(structure, arrays.values()) if labels else None)
        rows = Ragged.of(labels, np.int32)
    if not len(rows):
        raise UsageError(f"{SOURCE} has no rows")
    return features, rows, known
