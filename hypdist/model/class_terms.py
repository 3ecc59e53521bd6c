"""The table of each class's heaviest features, with which a row's best classes are scored again.

A table of embeddings has rank `dim` at most, and blurs rare features, which are often the ones that tell a
small class from its neighbours. A sparse centroid keeps them apart. The table also has each class's size, as
a head often favours large classes more than new rows bear out. hypdist.training.class_terms fills the
table, and hypdist.inference.rescoring uses it.
"""

from __future__ import annotations

import functools
import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.features import unit_rows
from hypdist.data.ragged import Ragged
from hypdist.sharding.draws import Initializer
from hypdist.sharding.mesh import MODEL
from hypdist.sharding.rows import take_rows
from hypdist.sharding.table import ShardedTable


class ClassTerms(ShardedTable):
    """For each class, the `width` heaviest features of its centroid. It is sharded as the head is.

    No gradient trains it.

    Attributes:
        ids: The features, (classes, width).
        weights: Their weights, which have length 1. Padding has weight 0.
        sizes: How large each class is, (classes,): ln(1 + n) for n training rows. No rows count as one.
        factors: Two numbers. A class's bonus is the first times a row's cosine with its centroid, plus the
            second times its size.
    """

    class_dims: ClassVar[dict[str, int]] = {"ids": 0, "weights": 0, "sizes": 0}

    def __init__(self, num_classes: int, num_features: int, width: int) -> None:
        super().__init__(num_classes, MODEL)
        self.num_features = num_features
        zeros, unused = Initializer("constant", 0), nnx.Rngs(0)
        self.ids = self.class_param("ids", zeros, (width,), unused, jnp.int32, nnx.Variable)
        self.weights = self.class_param("weights", zeros, (width,), unused, jnp.float32, nnx.Variable)
        self.sizes = self.class_param("sizes", zeros, (), unused, jnp.float32, nnx.Variable)
        self.factors = nnx.Variable(jnp.zeros(2, jnp.float32))

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def read(self, classes: np.ndarray) -> list[np.ndarray]:
        """These classes' `ids`, `weights` and `sizes`. Every process must call it, and gets them."""
        found = _read(*nnx.split(self), classes.ravel().astype(np.int32))
        return [
            np.asarray(found[name]).reshape(classes.shape + found[name].shape[1:]) for name in self.class_dims
        ]


@functools.partial(jax.jit, static_argnums=0)
def _read(graph: nnx.GraphDef, state: nnx.State, classes: Array) -> dict[str, Array]:
    table = nnx.merge(graph, state)
    # `ShardedTable.rows` would turn the ids into floats, to mark absent rows with NaN.
    rows = {name: take_rows(table.layout(), array, 0, classes) for name, array in table.table().items()}
    return jax.lax.with_sharding_constraint({name: one[: len(classes)] for name, one in rows.items()}, P())


def table_rows(
    centroids: Ragged, features: np.ndarray, counts: np.ndarray, width: int
) -> dict[str, np.ndarray]:
    """Rows of the table, for classes with these centroids and these counts of training rows.

    `features[i]` is the feature whose weight is `centroids.values[i]`. Any further counts get empty rows.
    """
    ids, weights = np.zeros((len(counts), width), np.int32), np.zeros((len(counts), width), np.float32)
    for row, (start, stop) in enumerate(itertools.pairwise(centroids.starts.tolist())):
        kept = start + np.argsort(-np.abs(centroids.values[start:stop]), kind="stable")[:width]
        ids[row, : len(kept)], weights[row, : len(kept)] = features[kept], centroids.values[kept]
    return {
        "ids": ids,
        "weights": unit_rows(weights),
        "sizes": np.log1p(np.maximum(counts, 1), dtype=np.float32),
    }
