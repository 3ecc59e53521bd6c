"""Ranking all classes for the rows of data sets."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hypdist.data.batches import Dataset
from hypdist.data.cache import digest
from hypdist.data.class_texts import Texts
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput
from hypdist.data.rows import Label, Row
from hypdist.encoders.inputs import Inputs
from hypdist.errors import UsageError
from hypdist.inference.metrics import RANKS, Metrics
from hypdist.inference.programs import Snapshot, rank_batch
from hypdist.model.module import Model
from hypdist.model.placing import grown, place_by_text
from hypdist.runs.record import Record
from hypdist.sharding.layout import round_up
from hypdist.sharding.peers import require_same
from hypdist.sharding.processes import BatchShare, to_devices


class Prediction(NamedTuple):
    labels: list[Label]
    scores: list[float]
    """Probabilities, best first: over all classes, or after the binary loss each label's own."""


@dataclasses.dataclass(frozen=True, repr=False)
class Ranker:
    """With several processes, all must make the same calls, and all get the results."""

    model: Model
    record: Record
    inputs: Inputs
    mesh: Mesh
    _kept: list[Snapshot] = dataclasses.field(default_factory=list, init=False, compare=False)

    def predict(self, datasets: Iterable[Dataset], k: int, threshold: float = 0.0) -> Iterator[Prediction]:
        require_same({"top_k": k})
        for dataset in datasets:
            for _, scores, ids in self.rank(dataset, k, probabilities=True):
                ids = np.where(scores >= threshold, ids, -1)
                for row, probabilities in zip(ids.tolist(), scores.tolist(), strict=True):
                    labels = [self.record.classes.labels[i] for i in row if i >= 0]
                    yield Prediction(labels, probabilities[: len(labels)])

    def evaluate(self, datasets: Iterable[Dataset], propensity: tuple[float, ...] = ()) -> dict[str, float]:
        metrics = Metrics(self.record.classes, self.record.hierarchy, propensity)
        for dataset in map(Dataset.labelled, datasets):
            metrics.skip(dataset.unlabelled)
            for rows, _, ids in self.rank(dataset, max(RANKS), probabilities=False):
                metrics.add(dataset, rows, ids)
        return metrics.result()

    def rank(self, dataset: Dataset, k: int, *, probabilities: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """Each batch's rows, scores and class ids."""
        started = itertools.starmap(self._started, self._calls(dataset, max(k, *RANKS), probabilities))
        # The host makes a batch, and hands out another's results, while the devices work.
        for (rows, found), _ in itertools.pairwise(itertools.chain(started, [(np.empty(0), ())])):
            scores, ids = (np.asarray(one)[: len(rows), :k] for one in found)
            if probabilities and not (finite := np.isfinite(scores).all(axis=1)).all():
                raise UsageError(
                    f"the scores of example {rows[finite.argmin()] + 1} of a group of {len(dataset)} are not "
                    "finite; look for huge or missing values among its features"
                )
            yield rows, scores, ids

    def _started(self, rows: np.ndarray, arguments: tuple[Any, ...]) -> Any:
        with jax.set_mesh(self.mesh):
            return rows, rank_batch(*arguments)

    def with_classes(self, texts: Texts) -> Ranker:
        """With further classes, each placed by its text."""
        old, labels = self.record.classes, list(texts)
        require_same({"the classes to add": digest([*texts.items()])[:12]})
        if len(known := np.flatnonzero(old.ids(labels) >= 0)):
            raise UsageError(
                f"the model has {len(known):,} of these classes already, such as {labels[known[0]]}"
            )
        if not self.inputs.takes_texts:
            raise UsageError("this model does not take texts, and so cannot place a class by its text")
        record = dataclasses.replace(self.record, classes=old.with_texts(texts), scores=None)
        features = self.inputs.features(Corpus.of([Row([], text) for text in texts.values()], "the classes"))
        with jax.set_mesh(self.mesh):
            model, ids = grown(self.model, len(record.classes)), record.classes.ids(labels)
            place_by_text(model, record.classes, ids, features, np.arange(len(ids)), self.mesh)
        return Ranker(model, record, record.inputs(self.inputs.featurize, self.inputs.cache), self.mesh)

    def trace_evaluation(self, dataset: Dataset) -> jax.stages.Traced:
        """The program that `evaluate` runs on it."""
        return rank_batch.trace(*next(self._calls(dataset.labelled(), max(RANKS), False))[1])

    @property
    def snapshot(self) -> Snapshot:
        if not (self._kept and self._kept[0].is_current):
            self._kept[:] = [Snapshot(self.model)]
        return self._kept[0]

    def _calls(
        self, dataset: Dataset, k: int, probabilities: bool
    ) -> Iterator[tuple[np.ndarray, tuple[Any, ...]]]:
        """Each batch's rows, and its arguments for `rank_batch`. Only predicting prepares the model."""
        model, k = self.snapshot, min(k, len(self.record.classes.labels))
        with jax.set_mesh(self.mesh):
            planes = model.planes if probabilities else None
        for rows, features, left_out in self.batches(dataset, on_host=probabilities):
            yield rows, (model.structure, k, probabilities, model.arrays, planes, features, left_out)

    def batches(
        self, dataset: Dataset, on_host: bool = True
    ) -> Iterator[tuple[np.ndarray, EncoderInput, Array | None]]:
        """Each batch's rows, their features and the classes that they leave out. There are three sizes."""
        share, count, store = self._share, len(dataset), dataset.features
        if self.model.spec.encoder.cheap:
            most = max(self.record.spec.data.batch_size, 256)
            size = 1 if count == 1 else 16 if count <= 64 else most
        else:  # Where a row is costly, few may be padding.
            most = self.record.spec.data.batch_size
            size = 1 if count == 1 else min(8, most) if count <= 4 * most else most
        size = round_up(size, share.devices)
        batches = [
            dataset.rows(np.arange(start, min(start + size, count))) for start in range(0, count, size)
        ]
        if on_host:
            store = self.snapshot.on_host(store)
        store = store.for_batches(batches) if batches else store
        for rows in batches:
            excluded = dataset.left_out(rows, size, least=4)
            mine = (
                store.read(rows, size, share),
                None if excluded is None else excluded[share.of(np.arange(size))],
            )
            yield rows, *(mine if self.mesh.size == 1 else to_devices(self.mesh, mine))

    @functools.cached_property
    def _share(self) -> BatchShare:
        return BatchShare.on(self.mesh)
