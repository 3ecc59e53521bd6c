"""The queries that an index is tuned and measured on, with their exact answers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Dataset
from hypdist.data.features import unit_rows
from hypdist.errors import UsageError
from hypdist.inference.embedding import embedded
from hypdist.inference.index.host import HostPoints, points_of_activations
from hypdist.inference.index.search import RANK
from hypdist.inference.programs import Structure
from hypdist.inference.ranker import Ranker
from hypdist.inference.shortcut import best_ids
from hypdist.losses.ranking import normalized_top_k
from hypdist.terminal import progress

COUNT = 2048
"""How many queries are made up, and the most that are taken of those given."""
LEAST_GIVEN = 200
"""Half of them tune the index, and fewer could not show that it misses one class in a hundred."""

_BATCH_SIZE = 256
_ALIKE = 4
"""A made-up query mixes this many classes: one from a random pool, and the nearest to it in direction."""
_STRAY = 0.5
"""The weight of an unrelated class that is then added, where the mix has weight 1."""
_RADII = np.geomspace(0.25, 8, 8)
"""The distances from the origin that made-up queries try, if the encoder has no fixed one."""


class Queries(NamedTuple):
    """Points, with their `RANK` best classes from scoring every class. The fields are as in `Scorer.rank`."""

    points: HostPoints
    log_p: np.ndarray
    ids: np.ndarray
    logsumexp: np.ndarray

    @classmethod
    def of(cls, ranker: Ranker, activations: np.ndarray) -> Queries:
        points = points_of_activations(ranker.snapshot, ranker.mesh, activations)
        return cls(points, *_ranked(ranker, activations))

    def take(self, rows: slice) -> Queries:
        return Queries(self.points.take(rows), self.log_p[rows], self.ids[rows], self.logsumexp[rows])


def given(ranker: Ranker, datasets: Iterable[Dataset]) -> np.ndarray:
    """The encoder's output for the first `COUNT` rows that it gives a direction."""
    batches = (batch for dataset in datasets for batch in embedded(ranker, dataset, tangent=True))
    vectors = list(itertools.islice((row for batch in batches for row in batch if row.any()), COUNT))
    if len(vectors) < LEAST_GIVEN:
        raise UsageError(
            f"an index needs at least {LEAST_GIVEN} queries that the model knows something of, not "
            f"{len(vectors)}; give more, or none"
        )
    return np.stack(vectors) / np.float32(ranker.model.spec.head.input_scale)


def made_up(ranker: Ranker) -> np.ndarray:
    """`COUNT` outputs that the encoder might give. Some have a clear best class, and others do not.

    Each lies somewhere between a class and others like it, and strays towards an unrelated class. Queries
    that only pointed at classes would leave too little probability outside the shortlist to test its sum.
    """
    rng, snapshot, classes = np.random.default_rng(0), ranker.snapshot, len(ranker.record.classes)
    ids = rng.choice(classes, min(classes, 2 * COUNT), replace=False).astype(np.int32)
    with jax.set_mesh(ranker.mesh):
        vectors = np.asarray(_vectors(snapshot.structure, snapshot.arrays, ids))[: len(ids)]
    # The noise gives a direction to a class that has none.
    pool = unit_rows(unit_rows(vectors) + rng.normal(0, 1e-4, vectors.shape)).astype(np.float32)
    own, unrelated = pool[rng.integers(len(pool), size=(2, COUNT))]
    alike = np.stack([pool[best_ids(pool @ one, _ALIKE)].sum(axis=0) for one in own]) - own
    doubt = rng.uniform(size=(COUNT, 1))
    between = unit_rows((1 - doubt) * own + doubt * unit_rows(alike))
    directions = unit_rows(between + _STRAY * unrelated).astype(np.float32)
    if length := ranker.model.spec.encoder.output_length():
        return length * directions
    # Short outputs count too: the classes' biases rank them, and so their best classes lie in other lists.
    lengths = _typical_length(ranker, directions) * 2 ** rng.uniform(-3, 1, (COUNT, 1))
    return (lengths * directions).astype(np.float32)


def _typical_length(ranker: Ranker, directions: np.ndarray) -> float:
    """The length at which the best class's probability is nearest to a half, as training leaves it."""
    head = ranker.model.spec.head
    lengths = _RADII * head.unit_length / head.input_scale
    tried = lengths[:, None, None] * directions[: _BATCH_SIZE // len(lengths)]
    log_p, _, _ = _ranked(ranker, np.concatenate(tried, dtype=np.float32))
    best = np.exp(log_p[:, 0]).reshape(len(lengths), -1).mean(axis=1)
    return float(lengths[np.abs(best - 0.5).argmin()])


def _ranked(ranker: Ranker, activations: np.ndarray) -> list[np.ndarray]:
    snapshot, k = ranker.snapshot, min(RANK, len(ranker.record.classes))
    sharpness, parts = np.float32(ranker.answerer.score_map.sharpness), []
    count, dim = activations.shape
    with jax.set_mesh(ranker.mesh), progress(count) as report:
        for start in range(0, count, _BATCH_SIZE):
            report(start, f"ranking exactly: {start:,} of {count:,} queries")
            batch = np.resize(activations[start : start + _BATCH_SIZE], (_BATCH_SIZE, dim))
            parts.append(jax.device_get(_rank(snapshot.structure, k, sharpness, snapshot.arrays, batch)))
    return [np.concatenate(column)[:count] for column in zip(*parts, strict=True)]


@functools.partial(jax.jit, static_argnums=0)
def _vectors(structure: Structure, arrays: list[Array], ids: Array) -> Array:
    model = structure.model(arrays)
    vectors = model.spec.head.vectors(model.head, model.head.classes_first(ids), model.c())
    return jax.lax.with_sharding_constraint(vectors, P())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rank(
    structure: Structure, k: int, sharpness: Array, arrays: list[Array], activations: Array
) -> tuple[Array, Array, Array]:
    model = structure.model(arrays)
    scale = sharpness * model.spec.loss.logit_scale
    found = normalized_top_k(model.head, model.lifted(activations).x, k, model.c(), None, scale)
    return jax.lax.with_sharding_constraint(found, P())
