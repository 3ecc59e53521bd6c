"""What a run says on the terminal."""

from __future__ import annotations

import numpy as np

from hypdist.data.batches import Source
from hypdist.data.corpus import Corpus
from hypdist.data.rows import Declared
from hypdist.model.blueprint import Blueprint, frozen_layers
from hypdist.model.scores import Calibration
from hypdist.sharding.peers import is_leader
from hypdist.terminal import tell
from hypdist.training.job import Job
from hypdist.training.step import encoder_update

_MANY_CLASSES = 100_000


def say(text: str) -> None:
    """Once, however many processes there are."""
    if is_leader():
        tell(text)


def summary(job: Job, data: Source, blueprint: Blueprint) -> str:
    """The run in one line."""
    spec, classes, featurizer = job.record.spec, job.record.classes, job.record.featurizer
    parts = [f"{len(data):,} examples"]
    # A corpus still has its rows without labels. A Grain data set has already lost them, but counts them.
    unlabelled = (len(job.rows.content) - len(data)) or getattr(data, "unlabelled", 0)
    if unlabelled:
        parts[-1] += f" ({unlabelled:,} rows without labels left out)"
    parts.append(f"{len(classes):,} classes")
    if classes.texts:
        parts[-1] += (
            f" ({np.sum(~classes.has_text):,} without a text, {len(classes.untrained):,} with only a text)"
        )
    if spec.data.exclude_own_class:
        parts.append("each row's own class left out")
    if featurizer:
        parts.append(featurizer.summary())
    if margin := getattr(spec.model.loss, "margin", 0):
        parts.append(f"margin {margin:g}")
    if spec.model.encoder.freeze_encoder:
        parts.append("frozen encoder")
    if update := encoder_update(blueprint, spec).summary:
        parts.append(update)
    if job.own.encoder is not None and (frozen := frozen_layers(job.own.encoder)):
        parts.append(f"{frozen} of the encoder's layers left in evaluation mode")
    parts.append(f"{spec.model.names['head']} head, dim {spec.model.head.dim}, batch {spec.data.batch_size}")
    parts.append(f"mesh {'x'.join(map(str, blueprint.mesh.axis_sizes))}")
    line = ", ".join(parts)
    if isinstance(job.rows.content, Corpus):
        line += _columns(job.rows.content.declared)
    if len(classes) > _MANY_CLASSES and not spec.model.loss.sampled_classes:
        line += "\nevery step scores all classes; --negatives 8192 would score a sample, far faster"
    return line


def about_scores(job: Job, calibration: Calibration | None) -> str:
    if calibration is None:
        return "the scores are not calibrated; hypdist calibrate fits them on further labelled rows"
    if job.valid is not None and not job.record.spec.data.raw_scores:
        return f"the scores are calibrated on {calibration.rows:,} validation rows"
    if job.record.spec.data.is_update:
        return "the scores keep the earlier run's calibration; a decision rule needs hypdist calibrate again"
    return f"the scores are calibrated on {calibration.rows:,} training rows, at step {calibration.step}"


def _columns(declared: Declared) -> str:
    def listed(names: tuple[str, ...]) -> str:
        return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")

    if declared.label_column is None:
        return ""
    content = listed(declared.content_columns or declared.columns)
    read = f"; labels from {declared.label_column}, input from {content}"
    return read + (f"; not read: {listed(declared.unread_columns)}" if declared.unread_columns else "")
