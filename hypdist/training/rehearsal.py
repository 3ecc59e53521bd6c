"""How an update learns its new rows without forgetting the earlier ones, which it does not have.

Two things keep what the earlier run knew. Each step also scores made-up rows of the earlier classes, so that
a new class does not take their place. And a weight moves by only a share of the optimizer's step: 1 for a new
class or feature, √(its new rows / all its rows) for an earlier class, and 0 for every other weight.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.batches import Dataset, Source
from hypdist.manifolds.vectors import norm
from hypdist.model.blueprint import Blueprint
from hypdist.model.module import Model
from hypdist.runs.record import Record
from hypdist.sharding.arrays import names_of
from hypdist.sharding.layout import pad_rows

_ROWS_FOR_EACH = 4
"""Made-up rows in a step, for each real one."""
_SPREAD = 0.75
"""The tangent of the angle between a made-up row and its class, which is about that of a real row."""


class MadeUpRows(NamedTuple):
    labels: Array
    directions: Array

    def as_long_as(self, outputs: Array, real: Array) -> Array:
        """The directions, scaled to the mean length of the encoder's `outputs` for a batch's `real` rows."""
        return self.directions * jax.lax.stop_gradient(jnp.mean(norm(outputs)[:, 0], where=real))


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    earlier_counts: np.ndarray
    """Each class's rows in the runs before."""
    weight: float
    """How many earlier rows there were for each new one."""
    class_shares: np.ndarray
    """For each class, the share of a step that it takes."""
    added_rows: dict[str, list[int]]
    """For each of the encoder's tables, by name, the rows of the features that this update adds."""

    @classmethod
    def of(cls, record: Record, data: Source) -> Rehearsal | None:
        """None for a run that is no update."""
        if not record.spec.data.is_update:
            return None
        classes = record.classes
        assert isinstance(data, Dataset) and classes.counts is not None
        counts = np.bincount(data.class_ids[data.labels.values], minlength=len(classes))
        return cls(
            classes.counts - counts,
            (classes.rows - len(data)) / len(data),
            np.sqrt(counts / np.maximum(classes.counts, 1)),
            record.spec.model.encoder.added_rows(record.featurizer),
        )

    def rows(self, model: Model, key: Array, batch: int) -> MadeUpRows:
        """Draws classes in proportion to their earlier rows, and for each a direction near its own vector."""
        count, head = _ROWS_FOR_EACH * batch, model.head
        for_labels, for_noise = jax.random.split(key)
        ends = np.cumsum(self.earlier_counts)
        ends = (ends * min(1, 2**30 / ends[-1])).astype(np.int32)  # Scaled down if need be, to fit int32.
        labels = jnp.searchsorted(ends, jax.random.randint(for_labels, (count,), 0, ends[-1]), side="right")
        padded = pad_rows(labels, head.layout().class_shards, -1)
        vectors = model.spec.head.vectors(head, head.classes_first(padded), model.c())[:count]
        noise = jax.random.normal(for_noise, vectors.shape)
        directions = vectors / norm(vectors) + _SPREAD * noise / norm(noise)
        return MadeUpRows(labels, directions / norm(directions))

    def restrained(self, blueprint: Blueprint, before: list[Array], state: nnx.State) -> nnx.State:
        """The state after a step, with each weight moved only its share of the way from `before`."""
        leaves, structure = jax.tree.flatten(state)
        for index, name in enumerate(names_of(state)):
            old, new = before[index], leaves[index]
            if not name.startswith("model.") or not jnp.issubdtype(new.dtype, jnp.floating):
                continue
            shares = self._shares(blueprint, name, new.shape)
            if shares is None:
                leaves[index] = old
            else:
                leaves[index] = jnp.where(shares == 1, new, old + shares * (new - old)).astype(new.dtype)
        return jax.tree.unflatten(structure, leaves)

    def _shares(self, blueprint: Blueprint, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """The share of a step that each row of the array `name` takes, shaped to broadcast to `shape`.

        None if the array is not a table of classes or features, and so does not move at all.
        """
        if name not in blueprint.row_axes:
            return None
        dim, length = blueprint.row_axes[name]
        shares = np.zeros(shape[dim], np.float32)
        if name.startswith("model.head."):
            shares[:length] = self.class_shares
        else:
            shares[self.added_rows.get(name.removeprefix("model.encoder."), [])] = 1
        return np.expand_dims(shares, [axis for axis in range(len(shape)) if axis != dim])
