"""Approximating a logit by an inner product, which is what a vector index can search.

With the link replaced by its tangent at a₀, whose slope is g, a logit becomes

    (g X, link(a₀) − g a₀, 1) · (scale W, scale, offset)

The left vector depends only on the row, and the right one only on the class. a₀ is about the product X · W of
the row's best classes, so the approximation is closest for those that matter. Where all classes have the
same scale and offset, it keeps their order exactly.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from hypdist.inference.index.host import HostLink, HostPlanes, HostPoints


@dataclasses.dataclass(frozen=True)
class Tangent:
    """Where the link is approximated: at a₀ = `along` · |X.space| + `time` · X.time."""

    along: float
    """The mean of a best class's W.space, along its row's direction."""
    time: float
    """The mean of a best class's W.time."""

    @classmethod
    def fit(cls, points: HostPoints, best: HostPlanes) -> Tangent:
        """`best` has each row's best classes, (rows, k)."""
        space = points.coordinates[:, None, :-1]
        along = np.sum(space * best.vectors[..., :-1], axis=-1) / np.linalg.norm(space, axis=-1)
        return cls(float(along.mean()), float(best.vectors[..., -1].mean()))

    def row_vectors(self, points: HostPoints, link: HostLink) -> np.ndarray:
        """(rows, dim + 3)."""
        space, time = points.coordinates[:, :-1], points.coordinates[:, -1:]
        at = self.along * np.sqrt(np.square(space).sum(axis=1, keepdims=True)) + self.time * time
        step = 0.02 * np.abs(at) + 1e-3  # A short secant stands for the tangent, so any link will do.
        value = link(at, points.floor)
        slope = (link(at + step, points.floor) - value) / step
        return np.concatenate([slope * points.coordinates, value - slope * at, np.ones_like(at)], axis=1)


def class_vectors(planes: HostPlanes) -> np.ndarray:
    """(classes, dim + 3)."""
    return np.column_stack([planes.scale[:, None] * planes.vectors, planes.scale, planes.offset])


def projections(row_vectors: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices (dim + 3, width) for the rows' and the classes' vectors, which keep their inner products.

    Clustering and quantising keep a class's squared error small, counting all coordinates alike. The classes'
    matrix weights each by its size in typical rows, which makes that error the logit's. Both matrices then
    rotate at random, so that each part of a quantised vector has an equal share of the variance.
    """
    size, last = row_vectors.shape[1], row_vectors[:, -3:].astype(np.float64)
    # The space coordinates share one weight. The last three move together, so their covariances matter.
    moments = np.mean(np.square(row_vectors[:, :-3], dtype=np.float64)) * np.eye(size)
    moments[-3:, -3:] = last.T @ last / len(last)
    variances, axes = np.linalg.eigh(moments)
    weights = np.sqrt(variances + 1e-6 * variances.max())  # Rows of one length leave two variances at 0.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, size)))[0].T
    return ((axes / weights) @ rotation).astype(np.float32), ((axes * weights) @ rotation).astype(np.float32)
