"""A new run's first state, and the sources of batches that depend on it.

Weights are drawn at random, or taken over from an earlier run. Then the encoder is fitted to the rows, and
each new class is pointed at the outputs for its own rows. The gradients from a random head would damage a
pretrained encoder, and a class with few rows would never lose its random start.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import Dataset, Source
from hypdist.data.class_texts import WithTexts
from hypdist.data.elements import Elements
from hypdist.inference.loading import open_run
from hypdist.model.blueprint import Blueprint
from hypdist.runs import checkpoints
from hypdist.sharding.peers import on_leader, require_same
from hypdist.training import first_classes, outputs
from hypdist.training.calibration import Calibrator, set_aside
from hypdist.training.class_texts import Refresher
from hypdist.training.job import Job, Sources
from hypdist.training.messages import say
from hypdist.training.transfer import transfer


class Initialised(NamedTuple):
    first_state: Callable[[], nnx.State]
    """Gives a new run's state. It may still have work to do, so call it while the step compiles."""
    data: Source
    valid: Dataset | None
    refresher: Refresher | None
    calibrator: Calibrator


def initialise(job: Job, blueprint: Blueprint, sources: Sources, wait: Callable[[], None]) -> Initialised:
    """Prepares the first state and the sources of batches, for a new run or one that resumes.

    `wait` returns once the program that draws random weights has compiled in the background.
    """
    encoder, classes = job.record.spec.model.encoder, job.record.classes
    state = _FirstState(job, blueprint)
    if job.parent or encoder.freeze_encoder or encoder.fits_to == "outputs" or sources.texts is not None:
        wait()  # These need a state before the step can be traced.
    if job.parent:
        state.take_over()

    data = sources.data
    rows_to_fit = data if encoder.fits_to is not None and isinstance(data, Dataset) else None
    if rows_to_fit is not None and not job.saved and (state.is_new & (classes.counts != 0)).any():
        state.rows_to_fit = rows_to_fit
        if encoder.fits_to == "outputs":
            state.get()  # Makes it now, so that damaged pretrained weights raise before anything is written.
    # A Grain data set that is read as it is needed may be augmented anew in each epoch.
    is_fixed = (
        encoder.freeze_encoder and isinstance(data, Dataset) and not isinstance(data.features, Elements)
    )
    if is_fixed and not encoder.class_terms_shape(job.record.featurizer):  # Those need the features.
        sources = _encoded_once(job, blueprint, sources, state)
    calibrator = Calibrator(job, blueprint, sources.data, sources.valid, sources.texts)
    is_encoded = sources.data is not data  # The encoder's stored outputs cannot be augmented.
    if not is_encoded and isinstance(data, Dataset) and job.record.featurizer:
        features = job.record.featurizer.for_training(
            data.features, encoder.augment, job.record.spec.data.seed
        )
        sources = sources._replace(data=dataclasses.replace(data, features=features))
    if sources.texts is None:
        return Initialised(state.get, sources.data, sources.valid, None, calibrator)

    refresher = _refresher(job, blueprint, sources)
    if not refresher.follow:
        return Initialised(state.get, sources.data, sources.valid, refresher, calibrator)
    if not job.saved:
        # A new class starts at its text's encoding, or halfway there if it was pointed at its examples.
        starts_at_mean = (rows_to_fit is not None) & (classes.counts != 0)
        pull = state.is_new * np.where(starts_at_mean, 0.5, 1)
        state.made = refresher(state.get(), pull)
    return Initialised(state.get, refresher.source, sources.valid, refresher, calibrator)


class _FirstState:
    """A state that is made at the first `get`, so that this work can overlap with compiling the step."""

    def __init__(self, job: Job, blueprint: Blueprint) -> None:
        self._job, self._blueprint = job, blueprint
        self.made: nnx.State | None = None
        self.is_new = np.ones(len(job.record.classes), bool)
        """For each class, whether no earlier run had it."""
        self.rows_to_fit: Dataset | None = None
        self.encoded: Dataset | None = None
        """The training rows with the body's outputs as their features, if fitting needed those."""

    def take_over(self) -> None:
        job = self._job
        assert job.parent is not None
        parent = open_run(job.parent, self._blueprint.mesh, job.own, exact=True)
        self.made, summary = transfer(parent, job.parent, job.record, self._blueprint)
        require_same({"what they find in --init-from": summary})
        say(f"starting from {job.parent}; {summary}")
        self.is_new = parent.record.classes.ids(job.record.classes.labels) < 0

    def get(self) -> nnx.State:
        fresh = self.made is None
        if self.made is None:
            self.made = self._blueprint.initial()
        if self.rows_to_fit is not None:
            self.made = self._fitted(self.made, self.rows_to_fit, fresh)
            self.rows_to_fit = None
        return self.made

    def _fitted(self, state: nnx.State, data: Dataset, fresh: bool) -> nnx.State:
        job, blueprint = self._job, self._blueprint
        spec, parts = job.record.spec.model.encoder, nnx.merge(blueprint.graph, state)
        model, features = parts["model"], data.features
        if fresh:
            spec.load_weights(model.encoder, job.record.featurizer)
        if spec.fits_to == "outputs":
            self.encoded = outputs.encoded(job, data, blueprint, nnx.state(parts))
            features = self.encoded.features
        aside = data.rows(set_aside(job.record.spec.data, len(data)))
        members = first_classes.members_of(data, len(self.is_new), without=aside)
        fitted = spec.fit_weights(model.encoder, features, members, fresh)
        first_classes.point_at_their_rows(model, members, self.is_new, fitted, blueprint.mesh.size)
        return jax.device_put(nnx.state(parts), blueprint.shardings)


def _encoded_once(job: Job, blueprint: Blueprint, sources: Sources, state: _FirstState) -> Sources:
    """With a frozen encoder's outputs in place of the features."""
    weights = _any_checkpoint(job, blueprint) if job.saved else state.get()

    def encoded(rows: Dataset | None) -> Dataset | None:
        return None if rows is None else outputs.encoded(job, rows, blueprint, weights)

    assert isinstance(sources.data, Dataset)
    data = state.encoded or outputs.encoded(job, sources.data, blueprint, weights)
    return Sources(data, encoded(sources.valid), encoded(sources.texts))


def _any_checkpoint(job: Job, blueprint: Blueprint) -> nnx.State:
    """The newest that is not damaged. Any will do, as a frozen encoder has the same weights in all."""
    *later, oldest = reversed(on_leader(job.folder.steps))
    for step in later:
        with contextlib.suppress(checkpoints.DamagedError):
            return checkpoints.restore(job.folder, step, blueprint)
    return checkpoints.restore(job.folder, oldest, blueprint)


def _refresher(job: Job, blueprint: Blueprint, sources: Sources) -> Refresher:
    spec = job.record.spec
    assert isinstance(sources.data, Dataset) and sources.texts is not None
    drawn = spec.model.loss.sampled_classes or spec.data.step_rows
    source = WithTexts(
        sources.data,
        job.record.classes,
        sources.texts.features,
        drawn,
        spec.data.seed,
        spec.data.step_rows,
        spec.model.loss.frequencies(job.record.classes.counts),
    )
    is_new = np.arange(len(job.record.classes)) >= spec.data.earlier_classes
    return Refresher(blueprint, source, max(spec.data.batch_size, 64), spec.rows_follow_texts, is_new)
