"""Where a run with a pretrained encoder starts, so that a random head does not undo the pretraining."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hypdist.data.batches import Dataset
from hypdist.data.features import Outputs
from hypdist.data.tokens import Tokenizer
from hypdist.encoders.pretrained import PretrainedEncoder, PretrainedSpec, load_weights
from hypdist.encoders.transformer import Shape
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.model.placing import put_classes
from hypdist.sharding.gathering import from_host, on_host
from hypdist.sharding.layout import round_up
from hypdist.sharding.rows import NO_ROW
from hypdist.training import outputs
from hypdist.training.job import Job

_SAMPLE, _BLOCK = 2**15, 2**13


def start(
    job: Job, blueprint: Blueprint, data: Dataset, state: nnx.State | None, new: np.ndarray
) -> tuple[nnx.State, Dataset]:
    """Points the classes that are `new` at their rows. `state` is from an earlier run, if there is one.

    Also gives the rows as they were encoded.
    """
    spec, tokenizer = job.record.spec.model.encoder, job.record.featurizer
    both = nnx.merge(blueprint.graph, state or blueprint.initial())
    model, encoder = both["model"], both["model"].encoder
    assert isinstance(spec, PretrainedSpec) and isinstance(tokenizer, Tokenizer)
    if state is None:
        load_weights(encoder.body, spec.source, Shape(**tokenizer.network))
    data = outputs.encoded(job, data, blueprint, nnx.state(both))
    assert isinstance(data.features, Outputs)
    if state is None:
        _fit_projection(encoder, data.features.values[:_SAMPLE])
    _point_classes(model, data, data.features, new, round_up(min(len(new), _BLOCK), blueprint.mesh.size))
    return jax.device_put(nnx.state(both), blueprint.shardings), data


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _fit_projection(encoder: PretrainedEncoder, sample: np.ndarray) -> None:
    """It takes off the mean, which is most of some models' outputs, and keeps the principal axes."""
    sample, (width, dim) = _unit(sample.astype(np.float64)), encoder.projection.kernel.shape
    mean, axes = sample.mean(axis=0) * len(sample) / (len(sample) + 1), np.eye(width, dim)
    if dim < width:
        axes = np.linalg.svd((sample - mean).T @ (sample - mean), hermitian=True)[0][:, :dim]
        axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])  # The same on any machine.
    axes /= max(np.sqrt(np.mean(np.sum(((sample - mean) @ axes) ** 2, axis=1))), 1e-6)
    for parameter, value in (encoder.projection.kernel, axes), (encoder.projection.bias, -mean @ axes):
        assert parameter is not None
        parameter.set_value(from_host(value.astype(np.float32), parameter[...].sharding))


def _point_classes(model: Model, data: Dataset, encoded: Outputs, new: np.ndarray, size: int) -> None:
    """`size` classes at a time, so that the host never holds the table."""
    import scipy.sparse  # Slow to import, and few runs need it.

    assert isinstance(model.encoder, PretrainedEncoder)
    labels, projection = data.labels, nnx.state(model.encoder.projection)
    kernel, bias = (on_host(leaf) for leaf in jax.tree.leaves([projection["kernel"], projection["bias"]]))
    rows = np.repeat(encoded.places, labels.lengths())
    marks = np.ones(len(rows), np.float32), (data.class_ids[labels.values], rows)
    members = scipy.sparse.csr_array(marks, shape=(len(new), len(labels)))
    classes = np.flatnonzero(new & (np.diff(members.indptr) > 0))
    for first in range(0, len(classes), size):
        block = members[chosen := classes[first : first + size]]
        ids, sums = np.full(size, NO_ROW, np.int32), np.zeros((size, len(bias)), np.float32)
        ids[: len(chosen)], used = chosen, np.unique(block.indices)
        for part in np.array_split(used, 1 + len(used) // _SAMPLE):
            sums[: len(chosen)] += block[:, part] @ _unit(_unit(encoded.values[part]) @ kernel + bias)
        put_classes(
            model.head, ids, model.spec.head.pointing(model.head, jnp.asarray(_unit(sums)), model.c())
        )
