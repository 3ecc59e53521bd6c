"""The ways in which a step updates the head."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.losses.sampling import Sample
from hypdist.losses.streamed import Call, streamed_losses
from hypdist.losses.updating import Updated, update_while_scoring
from hypdist.model.module import Model
from hypdist.optim.in_place import InPlace
from hypdist.runs.spec import RunSpec
from hypdist.sharding.table import ShardedTable


class Scored(NamedTuple):
    losses: Array
    """Each row's."""
    updated: Updated | None = None


class HeadUpdate:
    """The usual way: the optimizer applies the head's gradient, which with a sample has only its rows.

    A step makes one, differentiates `score`, lets the optimizer update the model, and calls `apply`.
    """

    def __init__(self, model: Model, optimizer: nnx.Optimizer, sample: Sample | None) -> None:
        self.touched: dict[ShardedTable, Array] = {} if sample is None else {model.head: sample.ids}
        """The tables of which the step needs only these rows."""
        self.in_place: ShardedTable | None = None
        """A table that `apply` updates, and whose gradient the step leaves alone."""

    def score(self, call: Call, weights: Array) -> tuple[Array, Scored]:
        """Gives a scalar to differentiate, and each row's loss.

        The scalar has the gradient of Σ weights · losses. In `FusedUpdate` its value means nothing.
        """
        losses = streamed_losses(*call)
        return jnp.sum(jnp.where(weights != 0, weights * losses, 0)), Scored(losses)

    def apply(self, scored: Scored) -> Array:
        """Updates `in_place`, and gives the squared length of its gradient."""
        return jnp.zeros(())


class FusedUpdate(HeadUpdate):
    """Each block of classes is updated as soon as its gradient is made."""

    def __init__(self, model: Model, optimizer: nnx.Optimizer, sample: Sample | None) -> None:
        super().__init__(model, optimizer, sample)
        self.in_place = model.head
        self._rows = InPlace(model, optimizer, model.head)

    def score(self, call: Call, weights: Array) -> tuple[Array, Scored]:
        stand_in, updated = update_while_scoring(call, weights, self._rows.tables, self._rows.update)
        return stand_in, Scored(updated.losses, updated)

    def apply(self, scored: Scored) -> Array:
        assert scored.updated is not None
        self._rows.commit(scored.updated.tables)
        return scored.updated.squared_gradient


def head_update(run: RunSpec) -> type[HeadUpdate]:
    """Rows that follow their texts pass a gradient on to the encoder, which a fused update would lose."""
    fused = run.model.fused and run.updates_in_place and not run.rows_follow_texts
    return FusedUpdate if fused else HeadUpdate
