"""A session's first state and its sources of batches, where those take more than drawing and reading."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import nnx

from hypdist.data.batches import Dataset, Source
from hypdist.data.class_texts import WithTexts
from hypdist.data.elements import Elements
from hypdist.data.pictures import PictureRows
from hypdist.encoders.bag import BagSpec
from hypdist.encoders.pretrained import PretrainedSpec
from hypdist.inference.loading import open_run
from hypdist.model.blueprint import Blueprint
from hypdist.runs import checkpoints
from hypdist.sharding.peers import agree, is_leader, on_leader
from hypdist.terminal import console
from hypdist.training import outputs, starting
from hypdist.training.class_texts import Refresher
from hypdist.training.job import Job
from hypdist.training.transfer import transfer


class Beginning(NamedTuple):
    first_state: Callable[[], nnx.State]
    """Gives a new run's state. It may still have work to do, so call it while the step compiles."""
    data: Source
    valid: Dataset | None
    refresher: Refresher | None


def say(text: str) -> None:
    if is_leader():
        console().print(text)


def begin(
    job: Job,
    blueprint: Blueprint,
    data: Source,
    valid: Dataset | None,
    texts: Dataset | None,
    wait: Callable[[], None],
) -> Beginning:
    """`wait` returns once the program that draws a state is compiled."""
    state, encoded, spec, classes = None, None, job.record.spec, job.record.classes
    encoder, new = spec.model.encoder, np.ones(len(classes), bool)
    pointed = isinstance(encoder, PretrainedSpec | BagSpec) and isinstance(data, Dataset)
    # A bag's start from the data changes no batch, so the step can be traced before it.
    can_defer = isinstance(encoder, BagSpec) and not encoder.freeze_encoder and texts is None
    if job.parent or encoder.freeze_encoder or texts or (pointed and not can_defer):
        wait()
    if job.parent:
        parent = open_run(job.parent, blueprint.mesh, job.own)
        state, summary = transfer(parent, job.parent, job.record, blueprint)
        agree({"what they find in --init-from": summary})
        say(f"starting from {job.parent}; {summary}")
        new = parent.record.classes.ids(classes.labels) < 0
        del parent
    if pointed and isinstance(data, Dataset) and not job.saved and (new & (classes.counts != 0)).any():
        start = functools.partial(starting.start, job, blueprint, data, state, new)
        if can_defer:
            return Beginning(lambda: start()[0], data, valid, None)
        state, encoded = start()
    # A Grain data set that is read as it is needed may be augmented anew in each epoch.
    if encoder.freeze_encoder and isinstance(data, Dataset) and not isinstance(data.features, Elements):
        state = state or (None if job.saved else blueprint.initial())
        weights = state or _any_checkpoint(job, blueprint)
        data = encoded or outputs.encoded(job, data, blueprint, weights)
        valid, texts = (rows and outputs.encoded(job, rows, blueprint, weights) for rows in (valid, texts))
    if isinstance(data, Dataset) and isinstance(data.features, PictureRows):
        augmented = dataclasses.replace(data.features, training=(encoder.augment, spec.data.seed))
        data = dataclasses.replace(data, features=augmented)

    def first_state() -> nnx.State:
        return state or blueprint.initial()

    if texts is None:
        return Beginning(first_state, data, valid, None)

    assert isinstance(data, Dataset)
    sampled = spec.model.loss.sampled_classes
    source = WithTexts(data, classes, texts.features, sampled or spec.data.step_rows, spec.data.seed)
    # Under the full softmax, a deep encoder's stale encodings would undo what the own parts have learned.
    follow = bool(sampled or encoder.shallow or encoder.freeze_encoder)
    refresher = Refresher(blueprint, source, max(spec.data.batch_size, 64), follow)
    if follow and not job.saved:  # A row that starts at the mean of its examples keeps half of that.
        state = refresher(first_state(), new * np.where(pointed & (classes.counts != 0), 0.5, 1))
    return Beginning(first_state, source if follow else data, valid, refresher)


def _any_checkpoint(job: Job, blueprint: Blueprint) -> nnx.State:
    *later, first = reversed(on_leader(job.folder.steps))
    for step in later:
        with contextlib.suppress(checkpoints.DamagedError):
            return checkpoints.restore(job.folder, step, blueprint)
    return checkpoints.restore(job.folder, first, blueprint)
