"""Calibrating a run's scores: on its validation rows, or else on training rows that it sets aside.

Rows that are set aside stay out of the first part of training. The calibration is then fitted on them, and
afterwards they come up several times an epoch, to make up for the steps that they missed.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import Batch, Dataset, Source
from hypdist.inference import calibrating
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.model.placing import place_at
from hypdist.parts import Values
from hypdist.runs.spec import DataSpec
from hypdist.sharding.peers import on_leader
from hypdist.sharding.processes import BatchShare
from hypdist.training import class_terms
from hypdist.training.class_texts import Refresher
from hypdist.training.job import Job

LEAST_ROWS, LEAST_STEPS = 200, 20
"""A smaller or shorter run sets no rows aside."""
SHARE, FEWEST, MOST = 0.15, 40, 2000
"""The share of the training rows that is set aside, and the bounds on their number."""
ASIDE_FOR = 0.6
"""The share of the steps that they miss."""
REPEATS = 4
"""How many times each of them comes up in an epoch afterwards."""
_MOST_VALIDATION_ROWS = 20_000


def plan(rows: int, steps: int) -> Values:
    """The fields of `DataSpec` for a new run that has no validation rows."""
    if rows < LEAST_ROWS or steps < LEAST_STEPS:
        return {}
    count = int(np.clip(SHARE * rows, FEWEST, MOST))
    return {"aside_rows": count, "aside_until": math.ceil(ASIDE_FOR * steps), "repeated_until": steps}


def set_aside(spec: DataSpec, examples: int) -> np.ndarray:
    """The sorted indices of the examples that are set aside, out of this many."""
    return _some(examples, spec.aside_rows, spec.seed)


def _some(examples: int, count: int, seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same stream in every NumPy version.
    return (
        np.sort(np.random.RandomState([seed, 2**31]).permutation(examples)[:count])
        if count
        else np.empty(0, int)
    )


@dataclasses.dataclass(frozen=True)
class Chosen:
    """Some examples of a source, with any repeats."""

    source: Source
    examples: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Batch:
        return self.source.batch(self.examples[indices], size, share, epoch)


def phases(spec: DataSpec, data: Source, steps: range) -> Iterator[tuple[Source, range]]:
    """Splits `steps` into phases, and yields each one's source of batches and its steps.

    Training first goes without the rows that are set aside, and then has `REPEATS` copies of each. Steps past
    `repeated_until`, as in a run that was extended, use the data as it is.
    """
    if not spec.aside_rows:
        yield data, steps
        return
    aside, everything = set_aside(spec, len(data)), np.arange(len(data))
    sources = [
        (Chosen(data, np.delete(everything, aside)), 0, spec.aside_until),
        (
            Chosen(data, np.append(everything, np.tile(aside, REPEATS - 1))),
            spec.aside_until,
            spec.repeated_until,
        ),
        (data, spec.repeated_until, steps.stop),
    ]
    for source, start, stop in sources:
        if part := range(max(start, steps.start), min(stop, steps.stop)):
            yield source, part


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """Fits what needs rows that the model has not seen: its class terms' factors, and then its calibration.

    It writes the calibration to the folder, in `take_rows_back` or in `finish`.
    """

    job: Job
    blueprint: Blueprint
    data: Source
    """The training rows, without augmentation."""
    valid: Dataset | None
    texts: Dataset | None
    """With a row for each class."""

    @property
    def aside_until(self) -> int:
        """The step after which the rows that were set aside come back, or 0."""
        spec = self.job.record.spec
        return min(spec.data.aside_until, spec.schedule.steps)

    def aside(self) -> Dataset | None:
        spec = self.job.record.spec.data
        if not (spec.aside_rows and isinstance(self.data, Dataset)):
            return None
        return dataclasses.replace(self.data, kept=self.data.rows(set_aside(spec, len(self.data))))

    def begin(self, state: nnx.State, step: int) -> nnx.State:
        """The state to train from at `step`, with any class terms filled from the rows not set aside.

        A run that was cut short and then extended has put those rows in its terms, so this takes them out.
        """
        if step and step >= self.aside_until:
            return state
        return self._with_terms(state, without=self.aside())

    def before_saving(self, state: nnx.State) -> nnx.State:
        """Fits the class terms' factors on any validation rows, so that each checkpoint has its own."""
        return state if self.valid is None else self._with_factors(state, self._validation_rows(MOST))

    def take_rows_back(self, state: nnx.State, refresher: Refresher | None) -> nnx.State:
        """Fits the factors and the calibration on the rows set aside, just before they rejoin training.

        A class with no other rows and no text has learned nothing yet, so it is then pointed at the encoder's
        output for its first row.
        """
        aside, classes = self.aside(), self.job.record.classes
        assert aside is not None and aside.kept is not None and classes.counts is not None
        # For each label of these rows: the position of its row in `aside.kept`, and its class.
        owners, entries = aside.labels.entries(aside.kept)
        label_classes = aside.class_ids[aside.labels.values[entries]]
        ids, first, counts = np.unique(label_classes, return_index=True, return_counts=True)
        is_unseen = (counts == classes.counts[ids]) & ~classes.has_text[ids]
        # The fit counts those classes as unknown labels (−1), which the model will also meet in use.
        known = np.where(np.isin(aside.class_ids, ids[is_unseen]), -1, aside.class_ids)
        rows = dataclasses.replace(aside, class_ids=known)

        def fitted(state: nnx.State) -> nnx.State:
            state = self._with_factors(state, rows)
            self._fit(state, rows, self.aside_until)
            return state

        if refresher and self.blueprint.model(state).class_terms is not None:
            # The classes will turn towards their texts at the end, and then gain less from their terms.
            seen = classes.counts - np.bincount(label_classes, minlength=len(classes))
            state = refresher.preview(state, seen, fitted)
        else:
            state = fitted(state)
        state = self._with_terms(state, without=None)
        if not is_unseen.any():
            return state
        parts = nnx.merge(self.blueprint.graph, state)
        first_rows = aside.kept[owners[first[is_unseen]]]
        place_at(parts["model"], classes, ids[is_unseen], aside.features, first_rows, self.blueprint.mesh)
        return jax.device_put(nnx.state(parts), self.blueprint.shardings)

    def finish(self, state: nnx.State, step: int) -> None:
        """Fits and writes the calibration of the run's last weights, if there are suitable rows."""
        record = self.job.record
        if record.spec.data.raw_scores:
            return
        if self.valid is not None:
            self._fit(state, self._validation_rows(_MOST_VALIDATION_ROWS), step)
        elif record.spec.data.aside_rows or record.spec.data.is_update:
            return  # It keeps the calibration from `take_rows_back`, or that of the earlier run.
        elif record.classes.several_a_row and isinstance(self.data, Dataset):
            # A softmax divides its probability among a row's labels, so each scores too low. Even a fit on
            # rows that the model was trained on is better than that.
            some = _some(len(self.data), MOST, record.spec.data.seed)
            self._fit(state, dataclasses.replace(self.data, kept=self.data.rows(some)), step)

    def _validation_rows(self, most: int) -> Dataset:
        assert self.valid is not None
        valid = self.valid.labelled()
        some = _some(len(valid), most, self.job.record.spec.data.seed)
        return dataclasses.replace(valid, kept=valid.rows(some))

    def _with_terms(self, state: nnx.State, without: Dataset | None) -> nnx.State:
        parts = nnx.merge(self.blueprint.graph, state)
        if (table := parts["model"].class_terms) is None:
            return state
        assert isinstance(self.data, Dataset)
        left_out = np.empty(0, int) if without is None or without.kept is None else without.kept
        class_terms.fill(table, self.job.record, self.data, self.texts, left_out)
        return jax.device_put(nnx.state(parts), self.blueprint.shardings)

    def _with_factors(self, state: nnx.State, rows: Dataset) -> nnx.State:
        parts = nnx.merge(self.blueprint.graph, state)
        if (table := parts["model"].class_terms) is None:
            return state

        def having(factors: np.ndarray) -> nnx.State:
            table.factors.set_value(factors)
            return jax.device_put(nnx.state(parts), self.blueprint.shardings)

        head_alone = self._ranker(having(np.zeros(2, np.float32)))
        return having(class_terms.best_factors(head_alone, rows))

    def _ranker(self, state: nnx.State, step: int | None = None) -> Ranker:
        record = dataclasses.replace(self.job.record, step=step)
        return Ranker(self.blueprint.model(state), record, self.job.inputs, self.blueprint.mesh)

    def _fit(self, state: nnx.State, rows: Dataset, step: int) -> None:
        calibration = calibrating.fit(self._ranker(state, step), [rows], prepared=False)
        on_leader(lambda: self.job.folder.write_calibration(calibration))
