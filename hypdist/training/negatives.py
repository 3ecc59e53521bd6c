"""The classes that a step scores, with `--negatives`."""

from __future__ import annotations

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import ClassTexts
from hypdist.losses.frequencies import Frequencies
from hypdist.losses.sampling import Sample, sample_classes
from hypdist.runs.record import Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding.gathering import from_host

_SAMPLING = 2**32 - 1
"""Folded into the seed, to keep these draws apart from the weights' and the dropout's streams."""


def step_frequencies(record: Record, mesh: Mesh) -> Frequencies | None:
    """The table that the step draws from, on every device. None if it draws uniformly, or not at all."""
    if record.spec.rows_follow_texts:  # The host draws.
        return None
    frequencies = record.spec.model.loss.frequencies(record.classes.counts)
    return jax.tree.map(lambda array: from_host(array, NamedSharding(mesh, P())), frequencies)


def step_sample(
    run: RunSpec,
    classes: int,
    labels: Array,
    chosen: ClassTexts | None,
    frequencies: Frequencies | None,
    step: Array,
) -> Sample | None:
    """The sample of step number `step`, or None if every class is scored."""
    if not run.model.loss.sampled_classes:
        return None
    if chosen:  # The host drew them, as it has their texts. Its padding may outnumber the classes.
        ids, log_weights = jax.lax.with_sharding_constraint((chosen.ids, chosen.log_weights), P())
        return Sample(ids, log_weights).shortened(classes)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(run.data.seed), _SAMPLING), step)
    return sample_classes(key, labels, classes, run.model.loss.sampled_classes, frequencies=frequencies)
