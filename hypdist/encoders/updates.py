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
        """The tables of which the step needs only these rows."""
        self.in_place: ShardedTable | None = None
        """A table that `apply` updates, and whose gradient the step leaves alone."""
        self.computed: Array | None = None
        """What it has worked out beforehand. The step differentiates with respect to that too."""

    def output(self, forward: Forward, computed: Array | None) -> Array:
        """For the rows of all the inputs, one after another."""
        return jnp.concatenate([forward(features) for features in self.inputs])

    def apply(self, d_computed: Array | None) -> Array:
        """Updates `in_place`, and gives the squared length of its gradient."""
        return jnp.zeros(())
