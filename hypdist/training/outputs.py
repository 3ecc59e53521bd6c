"""The encoder's output for every row, computed once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Dataset
from hypdist.data.cache import Append, Cache, Piece, digest
from hypdist.data.features import EncoderInput, Outputs
from hypdist.model.blueprint import Blueprint
from hypdist.sharding import peers
from hypdist.sharding.arrays import arrays_of
from hypdist.sharding.layout import round_up
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.terminal import progress
from hypdist.training.job import Job


def encoded(job: Job, dataset: Dataset, blueprint: Blueprint, state: nnx.State) -> Dataset:
    """The same rows, with the output of the encoder's body as their features.

    Only a pretrained text encoder's outputs stay in the cache for the next command, and only with one
    process. The user's code, or an image's file, could change without the cache noticing.
    """
    model, mesh, count = blueprint.model(state), blueprint.mesh, len(dataset.labels)
    model.eval()
    # A batch is padded to its longest text, which in shuffled rows hardly varies, so few shapes compile.
    order = np.random.RandomState(0).permutation(count)

    def build(append: Append, _: Iterable[Piece]) -> None:
        (graph, weights), share = nnx.split(model), BatchShare.on(mesh)
        size = round_up(min(job.record.spec.data.batch_size, count), share.devices)
        with progress(count) as report:
            for start in range(0, count, size):
                rows = order[start : start + size]
                features = dataset.features.read(rows, size, share)
                append(output=np.asarray(_encode(graph, weights, to_devices(mesh, features)))[: len(rows)])
                report(start + len(rows), f"encoding: {start + len(rows):,} of {count:,} rows")

    stamp = None  # What the outputs depend on besides the rows. With None, the cache does not keep them.
    featurizer = job.record.featurizer
    if featurizer and featurizer.output_width and featurizer.takes == "text" and peers.count() == 1:
        _, checksums = blueprint.inspect(arrays_of(nnx.state(model.body)))
        stamp = [checksums, digest(featurizer.stored()), model.spec.encoder.activations]
    arrays, _ = Cache(job.cache.folder).get(["outputs", dataset.fingerprint], stamp, build)
    places = np.argsort(order)  # Where each row is among the shuffled outputs.
    return dataclasses.replace(dataset, features=Outputs(arrays["output"], places))


@functools.partial(jax.jit, static_argnums=0)
def _encode(graph: nnx.GraphDef, weights: nnx.State, features: EncoderInput) -> Array:
    return jax.lax.with_sharding_constraint(nnx.merge(graph, weights).inferred(features), P())
