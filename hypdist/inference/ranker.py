"""Ranking all classes for the rows of data sets."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Dataset
from hypdist.data.cache import digest
from hypdist.data.class_texts import Texts
from hypdist.data.columns import Columns
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, power_of_two
from hypdist.data.pictures import Pictures
from hypdist.data.rows import Label, Row
from hypdist.encoders.bag import BagEncoder
from hypdist.encoders.inputs import Inputs
from hypdist.errors import UsageError
from hypdist.inference.metrics import RANKS, Metrics
from hypdist.losses.ranking import ranked
from hypdist.model.module import Model
from hypdist.model.placing import grown, place_by_text
from hypdist.runs.record import Record
from hypdist.sharding.layout import round_up
from hypdist.sharding.peers import agree
from hypdist.sharding.processes import Share, to_devices
from hypdist.terminal import warn

_Arguments = tuple[nnx.GraphDef, int, bool, nnx.State, EncoderInput, Array | None]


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

    def predict(self, datasets: Iterable[Dataset], k: int, threshold: float = 0.0) -> Iterator[Prediction]:
        agree({"top_k": k})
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
        result = metrics.result()
        if metrics.knows_no_label:
            warn("training saw none of the labels that are evaluated; check their column and their spelling")
        return result

    def rank(self, dataset: Dataset, k: int, *, probabilities: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """Each batch's rows, scores and class ids."""
        for rows, arguments in self._batches(dataset, k, probabilities):
            with jax.set_mesh(self.mesh):
                scores, ids = jax.device_get(_rank_batch(*arguments))
            if not (finite := np.isfinite(scores[: len(rows)]).all(axis=1)).all() and probabilities:
                raise UsageError(
                    f"the scores of example {rows[finite.argmin()] + 1} of a group of {len(dataset)} are not "
                    "finite; look for huge or missing values among its features"
                )
            yield rows, scores[: len(rows)], ids[: len(rows)]

    def with_classes(self, texts: Texts) -> Ranker:
        """With further classes, each placed by its text."""
        old, labels = self.record.classes, list(texts)
        agree({"the classes to add": digest([*texts.items()])[:12]})
        if len(known := np.flatnonzero(old.ids(labels) >= 0)):
            raise UsageError(
                f"the model has {len(known):,} of these classes already, such as {labels[known[0]]}"
            )
        if self.inputs.raw or isinstance(self.record.featurizer, Columns | Pictures):
            raise UsageError("this model does not take texts, and so cannot place a class by its text")
        record = dataclasses.replace(self.record, classes=old.with_texts(texts))
        features = self.inputs.features(Corpus.of([Row([], text) for text in texts.values()], "the classes"))
        with jax.set_mesh(self.mesh):
            model, ids = grown(self.model, len(record.classes)), record.classes.ids(labels)
            place_by_text(model, record.classes, ids, features, np.arange(len(ids)), self.mesh)
        return Ranker(model, record, record.inputs(self.inputs.featurize, self.inputs.cache), self.mesh)

    def trace_evaluation(self, dataset: Dataset) -> jax.stages.Traced:
        """The program that `evaluate` runs on it."""
        return _rank_batch.trace(*next(self._batches(dataset.labelled(), max(RANKS), False))[1])

    def _batches(
        self, dataset: Dataset, k: int, probabilities: bool
    ) -> Iterator[tuple[np.ndarray, _Arguments]]:
        """Each batch's rows, and its arguments for `_rank_batch`."""
        self.model.eval()
        (graph, state), k = nnx.split(self.model), min(k, len(self.record.classes.labels))
        for rows, features, left_out in self.batches(dataset):
            yield rows, (graph, k, probabilities, state, features, left_out)

    def batches(self, dataset: Dataset) -> Iterator[tuple[np.ndarray, EncoderInput, Array | None]]:
        """Each batch's rows, and on the devices their features and the classes that they leave out."""
        share = Share.on(self.mesh)
        most = max(self.record.spec.data.batch_size, 256 if isinstance(self.model.encoder, BagEncoder) else 1)
        size = round_up(min(most, power_of_two(len(dataset))), share.devices)
        count = len(dataset)
        batches = [
            dataset.rows(np.arange(start, min(start + size, count))) for start in range(0, count, size)
        ]
        store = dataset.features.for_batches(batches) if batches else dataset.features
        for rows in batches:
            excluded = dataset.left_out(rows, size)
            mine = (
                store.read(rows, size, share),
                None if excluded is None else excluded[share.of(np.arange(size))],
            )
            with jax.set_mesh(self.mesh):
                features, left_out = to_devices(self.mesh, mine)
            yield rows, features, left_out


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rank_batch(
    graph: nnx.GraphDef,
    k: int,
    probabilities: bool,
    state: nnx.State,
    features: EncoderInput,
    excluded: Array | None,
) -> tuple[Array, Array]:
    model: Model = nnx.merge(graph, state)
    x, best = model.lifted(model.embedded(features)).x, model.spec.loss.best if probabilities else ranked
    return jax.lax.with_sharding_constraint(best(model.head, x, k, model.c(), excluded), P())
