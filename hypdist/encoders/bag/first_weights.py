"""A new run's embeddings, which span the principal axes of the classes' centroids.

They set the classes apart from the first step, which random ones do not.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse

from hypdist.data.features import Arrays
from hypdist.encoders.bag.batches import Bags
from hypdist.encoders.bag.network import OUTPUT_SIZE, BagEncoder
from hypdist.encoders.spec import Matrix
from hypdist.sharding.gathering import on_host

_MOST_ENTRIES = 2**25
"""About the most entries that are summed into the centroids. Larger data is sampled to stay within it."""

_NOISE = 0.3
"""The share of its random draw that an embedding keeps."""


def fit(
    encoder: BagEncoder, features: Bags | Arrays, members: Matrix, fresh: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Sets a `fresh` encoder's embeddings, and returns a function from rows' indices to their sums.

    The arguments are those of `EncoderSpec.fit_weights`.
    """
    table = encoder.get_weights()["embedding"]
    offset = on_host(encoder.offset[...]) if hasattr(encoder, "offset") else 0

    def matrix(rows: np.ndarray) -> Matrix:
        """Rows × features."""
        return features.tree[rows] if isinstance(features, Arrays) else matrix_of(features, rows, len(table))

    if fresh:
        count = members.shape[1]
        entries = features.tree.size if isinstance(features, Arrays) else len(features.ids)
        summed_entries = entries * members.nnz // count  # A row counts once for each of its labels.
        rows = np.arange(0, count, 1 + summed_entries // _MOST_ENTRIES)
        sampled = members[:, rows]
        has_rows = np.diff(sampled.indptr) > 0
        centroids = sampled[has_rows] @ matrix(rows)
        axes = principal_axes(centroids, table)
        # Scale the axes so that the sums, measured on up to 2,048 rows, have coordinates of `OUTPUT_SIZE`.
        size = np.sqrt(np.mean((matrix(rows[:: 1 + len(rows) // 2048]) @ axes) ** 2))
        axes *= OUTPUT_SIZE / size if size > 1e-9 else 0
        table = axes + _NOISE * table
        encoder.set_weights({"embedding": table})
    return lambda rows: matrix(rows) @ table + offset


def matrix_of(bags: Bags, rows: np.ndarray, features: int) -> scipy.sparse.csr_array:
    """These rows × the features."""
    _, entries = bags.weights.entries(rows)
    starts = np.append(0, np.cumsum(bags.weights.lengths(rows))).astype(np.int32)
    parts = bags.weights.values[entries], bags.ids[entries], starts
    return scipy.sparse.csr_array(parts, shape=(len(rows), features))


def principal_axes(centroids: Matrix, axes: np.ndarray) -> np.ndarray:
    """The centroids' approximate principal axes, by two rounds of subspace iteration from random `axes`.

    Each centroid is scaled to length 1, so that every class counts the same.
    """
    squares = np.ravel((centroids * centroids).sum(axis=1))[:, None]
    weights = 1 / np.sqrt(np.maximum(squares, 1e-24, dtype=np.float32))
    for _ in range(2):
        axes = centroids.T @ (weights * _orthonormal(weights * (centroids @ axes)))
        axes = _orthonormal(axes)
    return axes


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """The orthonormal columns that are nearest to these columns A, which are A (AᵀA)^(−1/2).

    Unlike eigenvectors they vary smoothly with A, so every host finds the same.
    """
    values, vectors = np.linalg.eigh((columns.T @ columns).astype(np.float64))
    # About 1 / √value, but it goes to 0 with the value, so that directions that A lacks are not magnified.
    factors = values / (np.abs(values) + 1e-5 * values[-1] + 1e-30) ** 1.5
    return columns @ ((vectors * factors) @ vectors.T).astype(np.float32)
