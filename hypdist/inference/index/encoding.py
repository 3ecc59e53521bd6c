"""From the rows of a data set to their points on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from hypdist.data.batches import Dataset
from hypdist.inference.index.host import HostPoints, points_of_activations, points_of_features
from hypdist.inference.programs import Snapshot
from hypdist.model.module import Model

Batches = Callable[[Dataset], Iterator[tuple[np.ndarray, Any, Any]]]
"""The type of `Ranker.batches`, which yields each batch's rows, features and excluded classes."""


class PointFinder:
    """Runs a model's encoder: in NumPy if it can, since one call into JAX takes about as long as a search."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        self.mesh, self.snapshot = mesh, Snapshot(model)
        self._directions = model.spec.encoder.directions_on_host(model.encoder)
        # The points of two outputs: zero, and one of the encoder's fixed length along the first axis.
        outputs = np.zeros((2, model.head.dim), np.float32)
        outputs[1, 0] = model.spec.encoder.output_length() or 0
        self._two_points = points_of_activations(self.snapshot, mesh, outputs)
        self.origin = self._two_points.take(slice(1))

    def points(
        self, dataset: Dataset, size: int, batches: Batches
    ) -> Iterator[tuple[np.ndarray, HostPoints]]:
        """At most `size` rows at a time, with their points."""
        if self._directions:
            for start in range(0, len(dataset), size):
                rows = dataset.rows(np.arange(start, min(start + size, len(dataset))))
                yield rows, self._along(self._directions(dataset.features, rows))
            return
        for rows, features, _ in batches(dataset):
            points = points_of_features(self.snapshot, self.mesh, features)
            for start in range(0, len(rows), size):
                part = slice(start, min(start + size, len(rows)))
                yield rows[part], points.take(part)

    def _along(self, vectors: np.ndarray) -> HostPoints:
        """The points for encoder outputs that lie along `vectors`, computed without JAX.

        Every output is zero or has the encoder's fixed length, and the map from outputs to points treats all
        directions alike. So a zero vector gives the origin, and any other gives the second of `_two_points`,
        turned from the first axis to the vector's direction.
        """
        lengths = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
        points = self._two_points.take((lengths[:, 0] != 0).astype(int))
        points.coordinates[:, :-1] = points.coordinates[:, :1] * vectors / np.maximum(lengths, 1e-12)
        return points
