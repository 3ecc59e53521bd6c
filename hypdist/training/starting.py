"""Where a run starts: with an encoder that sets the classes apart, and each class among its own rows.

A random head would undo a pretrained encoder, and with a few rows a class it never forgets its noise.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import nnx

from hypdist.data.batches import Dataset
from hypdist.data.features import Arrays, Bags, Outputs
from hypdist.encoders.bag import OUTPUT_SIZE, BagEncoder
from hypdist.encoders.pretrained import PretrainedEncoder, PretrainedSpec, load_weights
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.model.placing import put_classes
from hypdist.sharding.gathering import from_host, on_host
from hypdist.sharding.layout import round_up
from hypdist.training import outputs
from hypdist.training.job import Job

_SAMPLE, _BLOCK, _ENTRIES = 2**15, 2**14, 2**25

Embed = Callable[[np.ndarray], np.ndarray]
"""Maps rows' numbers to the encoder's output, of any length."""

Matrix = Any
"""SciPy's or NumPy's."""


def start(
    job: Job, blueprint: Blueprint, data: Dataset, state: nnx.State | None, new: np.ndarray
) -> tuple[nnx.State, Dataset | None]:
    """Points the classes that are `new` at their rows. `state` is from an earlier run, if there is one.

    Also gives the rows as a pretrained encoder encoded them.
    """
    spec, encoded = job.record.spec.model.encoder, None
    both = nnx.merge(blueprint.graph, state or blueprint.initial())
    model, encoder, members = both["model"], both["model"].encoder, _members(data, len(new))
    if isinstance(spec, PretrainedSpec):
        if state is None:
            load_weights(encoder.body, spec.source, job.record.featurizer)
        encoded = outputs.encoded(job, data, blueprint, nnx.state(both))
        assert isinstance(encoded.features, Outputs)
        embed, radius = _projected(encoder, encoded.features, fit=state is None), 1.0
    else:
        assert isinstance(data.features, Bags | Arrays)
        embed, radius = _summed(encoder, data.features, members, fit=state is None), encoder.radius or 1.0
    _point_classes(model, members, new, embed, radius, round_up(min(len(new), _BLOCK), blueprint.mesh.size))
    return jax.device_put(nnx.state(both), blueprint.shardings), encoded


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _members(data: Dataset, classes: int) -> scipy.sparse.csr_array:
    """Classes × rows."""
    rows = np.repeat(np.arange(len(data.labels), dtype=np.int32), data.labels.lengths())
    marks = np.ones(len(rows), np.float32), (data.class_ids[data.labels.values], rows)
    return scipy.sparse.csr_array(marks, shape=(classes, len(data.labels)))


def _projected(encoder: PretrainedEncoder, encoded: Outputs, fit: bool) -> Embed:
    """A fitted projection takes off the mean, which is most of some outputs, and keeps the principal axes."""
    parameters = encoder.projection.kernel, encoder.projection.bias
    assert parameters[1] is not None
    if fit:
        sample, (width, dim) = _unit(encoded.values[:_SAMPLE].astype(np.float64)), parameters[0].shape
        mean, axes = sample.mean(axis=0) * len(sample) / (len(sample) + 1), np.eye(width, dim)
        if dim < width:
            axes = np.linalg.svd((sample - mean).T @ (sample - mean), hermitian=True)[0][:, :dim]
            axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])  # The same on any machine.
        axes /= max(np.sqrt(np.mean(np.sum(((sample - mean) @ axes) ** 2, axis=1))), 1e-6)
        for parameter, value in (parameters[0], axes), (parameters[1], -mean @ axes):
            parameter.set_value(from_host(value.astype(np.float32), parameter[...].sharding))
    kernel, bias = on_host(parameters[0][...]), on_host(parameters[1][...])
    return lambda rows: _unit(encoded.values[encoded.places[rows]]) @ kernel + bias


def _summed(encoder: BagEncoder, features: Bags | Arrays, members: Matrix, fit: bool) -> Embed:
    """Fitted embeddings span the principal axes of the classes' centroids, over a little of their draw."""
    table, count = encoder.get_weights()["embedding"], members.shape[1]
    offset = on_host(encoder.offset[...]) if hasattr(encoder, "offset") else 0

    def matrix(rows: np.ndarray) -> Matrix:
        if isinstance(features, Arrays):
            return features.tree[rows]
        entries, starts = (
            features.weights.entries(rows)[1],
            np.append(0, np.cumsum(features.weights.lengths(rows))),
        )
        parts = features.weights.values[entries], features.ids[entries], starts.astype(np.int32)
        return scipy.sparse.csr_array(parts, shape=(len(rows), len(table)))

    if fit:
        entries = features.tree.size if isinstance(features, Arrays) else len(features.ids)
        rows = np.arange(0, count, 1 + entries * members.nnz // count // _ENTRIES)
        sampled = members[:, rows]
        axes = _principal_axes(sampled[np.diff(sampled.indptr) > 0] @ matrix(rows), table)
        size = np.sqrt(np.mean((matrix(rows[:: 1 + len(rows) // 2048]) @ axes) ** 2))
        axes *= OUTPUT_SIZE / size if size > 1e-9 else 0
        table = axes + 0.3 * table
        encoder.set_weights({"embedding": table})
    return lambda rows: matrix(rows) @ table + offset


def _principal_axes(centroids: Matrix, axes: np.ndarray) -> np.ndarray:
    """Nearly, by two rounds of subspace iteration from random `axes`. Each class counts the same."""
    squares = np.ravel((centroids * centroids).sum(axis=1))[:, None]
    weights = 1 / np.sqrt(np.maximum(squares, 1e-24, dtype=np.float32))
    for _ in range(2):
        axes = centroids.T @ (weights * _orthonormal(weights * (centroids @ axes)))
        axes = _orthonormal(axes)
    return axes


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """The nearest such columns. Unlike eigenvectors they vary smoothly, so every host finds the same."""
    values, vectors = np.linalg.eigh((columns.T @ columns).astype(np.float64))
    factors = values / (np.abs(values) + 1e-5 * values[-1] + 1e-30) ** 1.5  # What is not there stays out.
    return columns @ ((vectors * factors) @ vectors.T).astype(np.float32)


def _point_classes(
    model: Model, members: Matrix, new: np.ndarray, embed: Embed, radius: float, size: int
) -> None:
    """`size` classes at a time, so that the host never holds the table."""
    spec, classes = model.spec.head, np.flatnonzero(new & (np.diff(members.indptr) > 0))
    length = spec.init_scale * spec.row_length(radius * spec.input_scale)
    for first in range(0, len(classes), size):
        block = members[chosen := classes[first : first + size]]
        ids, sums = np.full(size, -1, np.int32), np.zeros((size, spec.dim), np.float32)
        ids[: len(chosen)], used = chosen, np.unique(block.indices)
        for part in np.array_split(used, 1 + len(used) // _SAMPLE):
            sums[: len(chosen)] += block[:, part] @ _unit(embed(part))
        ids[~sums.any(axis=1)] = -1  # Rows without features point nowhere.
        put_classes(model.head, ids, spec.pointing(model.head, jnp.asarray(length * _unit(sums)), model.c()))
