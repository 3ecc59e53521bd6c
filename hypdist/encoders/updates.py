"""How an encoder takes part in a training step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.data.features import EncoderInput
from hypdist.sharding.table import ShardedTable

Forward = Callable[[EncoderInput], Array]
"""Runs the copy of the encoder that is being differentiated."""


class EncoderUpdate:
    """The usual way: the encoder is differentiated whole, and the optimizer applies its gradient.

    A step makes one, differentiates `output`, lets the optimizer update the model, and calls `apply`.
    """

    summary: ClassVar[str] = ""
    """A few words for the first line of training."""

    def __init__(
        self, encoder: nnx.Module, model: nnx.Module, optimizer: nnx.Optimizer, inputs: Sequence[EncoderInput]
    ) -> None:
        self.inputs = inputs
        self.touched: dict[ShardedTable, Array] = {}
        """For each table of which the step needs only some rows, the ids of those rows."""
        self.in_place: ShardedTable | None = None
        """A table that `apply` updates itself, in place of the optimizer."""
        self.computed: Array | None = None
        """A value computed outside the differentiated function, such as the bag's sums of embeddings.

        The step passes it to `output`, and its gradient to `apply`.
        """

    def output(self, forward: Forward, computed: Array | None) -> Array:
        """The encoder's output for the rows of all the inputs, one after another."""
        return jnp.concatenate([forward(features) for features in self.inputs])

    def apply(self, d_computed: Array | None) -> Array:
        """Updates `in_place`, and gives the squared length of its gradient."""
        return jnp.zeros(())
