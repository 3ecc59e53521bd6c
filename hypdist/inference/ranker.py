"""Ranking the classes for the rows of data sets."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hypdist.choices import RANKS
from hypdist.data.batches import Dataset
from hypdist.data.cache import digest
from hypdist.data.class_texts import Texts
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput
from hypdist.data.rows import Row
from hypdist.encoders.bag.batches import Bags
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.inputs import Inputs
from hypdist.errors import UsageError
from hypdist.inference.answers import LEAST_RANKED, Answerer, Prediction, Ranked
from hypdist.inference.index.ranking import Index
from hypdist.inference.metrics import Metrics
from hypdist.inference.programs import Snapshot, rank_batch
from hypdist.inference.rescoring import RESCORED
from hypdist.model.module import Model
from hypdist.model.placing import grown, place_at, take_terms_from
from hypdist.model.scores import Calibration
from hypdist.runs.record import Record
from hypdist.sharding.layout import round_up
from hypdist.sharding.peers import require_same
from hypdist.sharding.processes import BatchShare, to_devices


@dataclasses.dataclass(frozen=True, repr=False)
class Ranker:
    """A model on a mesh, with its run's record. It finds the best classes for rows, batch by batch.

    With several processes, all must make the same calls, and all get the results.
    """

    model: Model
    record: Record
    inputs: Inputs
    mesh: Mesh
    index: Index | None = None
    """An export's index. With one, only a shortlist of each row's classes is scored."""
    _kept: list[Snapshot] = dataclasses.field(default_factory=list, init=False, compare=False)
    """The latest snapshot, if any. It is in a list so that a frozen instance can replace it."""

    @functools.cached_property
    def answerer(self) -> Answerer:
        return Answerer(self.record.classes.labels, self.record.score_map(self.model), self.record.hierarchy)

    def predict(self, datasets: Iterable[Dataset], k: int, threshold: float = 0.0) -> Iterator[Prediction]:
        require_same({"top_k": k})
        for dataset in datasets:
            for _, ranked in self.rank(dataset, self.answerer.depth(k)):
                yield from self.answerer.predictions(ranked, k, threshold)

    def evaluate(self, datasets: Iterable[Dataset], propensity: tuple[float, ...] = ()) -> dict[str, float]:
        """The ranking's metrics, as training logs them. `Evaluation` measures the scores too."""
        metrics = Metrics(self.record.classes, self.record.hierarchy, propensity)
        for dataset in map(Dataset.labelled, datasets):
            metrics.skip(dataset.unlabelled)
            for rows, ranked in self.rank(dataset, max(RANKS), prepared=False):
                metrics.add(dataset, rows, ranked.ids)
        return metrics.result()

    def rank(
        self, dataset: Dataset, k: int, sharpness: float | None = None, prepared: bool = True
    ) -> Iterator[tuple[np.ndarray, Ranked]]:
        """Each batch's rows, and at least their k best classes. `sharpness` defaults to the scores' own.

        With `prepared`, it uses the snapshot's `planes` and `on_host`. They take a little time to set up for
        new weights, and make each later call quicker.
        """
        sharpness = self.answerer.score_map.sharpness if sharpness is None else sharpness
        featurizer = self.record.featurizer or Featurizer()
        if self.index and self.index.covers(dataset, k):
            found = self.index.rank(dataset, self._depth(k), sharpness, self.batches)
        else:
            found = self._rank_exactly(dataset, k, sharpness, prepared)
        for rows, (log_p, ids, logsumexp) in found:
            has_own = (
                np.zeros(len(rows), bool) if dataset.has_own_class is None else dataset.has_own_class[rows]
            )
            ranked = Ranked(log_p, ids, logsumexp, featurizer.familiarity(dataset.features, rows), has_own)
            yield rows, self._rescored(ranked, sharpness, dataset, rows).first(max(k, LEAST_RANKED))

    def _rescored(self, ranked: Ranked, sharpness: float, dataset: Dataset, rows: np.ndarray) -> Ranked:
        rescorer, bags = self.snapshot.rescorer, dataset.features
        if rescorer is None or not rescorer.factors.any():
            return ranked
        assert isinstance(bags, Bags)
        with jax.set_mesh(self.mesh):  # With several processes, it reads the terms from the devices.
            return rescorer(ranked, sharpness, bags.weights, bags.ids, rows)

    def _depth(self, k: int) -> int:
        """How many classes the head ranks when k are asked for."""
        least = LEAST_RANKED if self.model.class_terms is None else RESCORED
        return min(max(k, least), len(self.record.classes))

    def _rank_exactly(
        self, dataset: Dataset, k: int, sharpness: float, prepared: bool
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """Each batch's rows and the first three fields of their `Ranked`, from the logits of all classes."""
        started = itertools.starmap(self._dispatch, self._calls(dataset, k, sharpness, prepared))
        # `pairwise` starts the next batch before this one's results are read, so the devices work while the
        # host does. The dummy at the end gives the last batch a pair.
        for (rows, found), _ in itertools.pairwise(itertools.chain(started, [(np.empty(0, int), ())])):
            yield rows, tuple(np.asarray(one)[: len(rows)] for one in found)

    def _dispatch(self, rows: np.ndarray, arguments: tuple[Any, ...]) -> Any:
        """Starts ranking one batch on the devices, and does not wait for the result."""
        with jax.set_mesh(self.mesh):
            return rows, rank_batch(*arguments)

    def with_calibration(self, calibration: Calibration) -> Ranker:
        return dataclasses.replace(self, record=dataclasses.replace(self.record, calibration=calibration))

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
        record = dataclasses.replace(
            self.record, classes=old.with_texts(texts), scores=None
        ).with_other_weights()
        features = self.inputs.features(Corpus.of([Row([], text) for text in texts.values()], "the classes"))
        with jax.set_mesh(self.mesh):
            model, ids = grown(self.model, len(record.classes)), record.classes.ids(labels)
            place_at(model, record.classes, ids, features, np.arange(len(ids)), self.mesh)
            if model.class_terms is not None:
                take_terms_from(model.class_terms, ids, features)
        index = self.index.with_classes(model) if self.index and self.index.is_current() else None
        return Ranker(
            model, record, record.inputs(self.inputs.featurize, self.inputs.cache), self.mesh, index
        )

    def trace_ranking(self, dataset: Dataset, k: int = LEAST_RANKED) -> jax.stages.Traced:
        """Traces the program with which training will rank `dataset`, so that it can be compiled early."""
        return rank_batch.trace(*next(self._calls(dataset.labelled(), k, 1.0, prepared=False))[1])

    @property
    def snapshot(self) -> Snapshot:
        if not (self._kept and self._kept[0].is_current):
            self._kept[:] = [Snapshot(self.model)]
        return self._kept[0]

    def _calls(
        self, dataset: Dataset, k: int, sharpness: float, prepared: bool
    ) -> Iterator[tuple[np.ndarray, tuple[Any, ...]]]:
        """Each batch's rows, and its arguments for `rank_batch`."""
        model, k = self.snapshot, self._depth(k)
        with jax.set_mesh(self.mesh):
            planes = model.planes if prepared else None
        for rows, features, left_out in self.batches(dataset, on_host=prepared):
            yield rows, (model.structure, k, np.float32(sharpness), model.arrays, planes, features, left_out)

    def batches(
        self, dataset: Dataset, on_host: bool = True
    ) -> Iterator[tuple[np.ndarray, EncoderInput, Array | None]]:
        """Each batch's rows, their features and the classes that they leave out.

        Each shape is compiled anew, so batches are padded to one of three sizes: one row, small or full.
        """
        share, count, store = self._share, len(dataset), dataset.features
        full = self.record.spec.data.batch_size
        if count == 1:
            size = 1
        elif self.model.spec.encoder.cheap:
            size = 16 if count <= 64 else max(full, 256)
        else:  # Padding costs as much to encode as real rows, so small batches serve up to 4 full ones' rows.
            size = min(8, full) if count <= 4 * full else full
        size = round_up(size, share.devices)
        batches = [
            dataset.rows(np.arange(start, min(start + size, count))) for start in range(0, count, size)
        ]
        if on_host:
            store = self.snapshot.on_host(store)
        store = store.for_batches(batches) if batches else store
        for rows in batches:
            excluded = dataset.left_out(rows, size, least=4)  # So that up to 4 exclusions share one shape.
            local = (  # This process's share of the batch.
                store.read(rows, size, share),
                None if excluded is None else excluded[share.of(np.arange(size))],
            )
            yield rows, *(local if self.mesh.size == 1 else to_devices(self.mesh, local))

    @functools.cached_property
    def _share(self) -> BatchShare:
        return BatchShare.on(self.mesh)
