"""Examples as the head sees them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Dataset
from hypdist.data.features import EncoderInput
from hypdist.errors import UsageError
from hypdist.heads.euclidean import CosineHead
from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.inference.programs import Structure
from hypdist.inference.ranker import Ranker
from hypdist.manifolds.vectors import norm


def embedded(ranker: Ranker, dataset: Dataset, tangent: bool) -> Iterator[np.ndarray]:
    """Yields the points that the head scores, a batch at a time.

    With `tangent` it yields vectors at the origin instead. Each has its point's direction, and is as long as
    the point is far from the origin. For a cosine head, both have length 1.
    """
    snapshot = ranker.snapshot
    for rows, features, _ in ranker.batches(dataset):
        with jax.set_mesh(ranker.mesh):
            points = np.asarray(_embed(snapshot.structure, tangent, snapshot.arrays, features))[: len(rows)]
        if not np.isfinite(points).all():
            raise UsageError("an embedding is not finite; look for huge or missing values among the features")
        yield points


@functools.partial(jax.jit, static_argnums=(0, 1))
def _embed(structure: Structure, tangent: bool, arrays: list[Array], features: EncoderInput) -> Array:
    model = structure.model(arrays)
    head = model.head
    h = model.embedded(features)
    x, radius, _ = model.lifted(h)
    if tangent:
        x = radius[:, None] * h / norm(h)
    elif isinstance(head, HyperbolicHead):
        x = head.manifold.expmap_0(x, model.c())
    return jax.lax.with_sharding_constraint(x / norm(x) if isinstance(head, CosineHead) else x, P())
