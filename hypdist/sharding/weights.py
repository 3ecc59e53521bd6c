"""Fully sharded data parallelism: each device keeps a slice of a weight, and gathers it only to use it."""

from __future__ import annotations

import math

import jax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.sharding.layout import Axes, Tree

LARGE = 2**22
"""A user's own encoder is sharded if it has more parameters than this, and replicated otherwise."""


def sliced(shape: tuple[int, ...]) -> tuple[Axes, ...]:
    """The partition spec that splits a weight of this shape over all devices.

    It splits the longest axis whose length is a multiple of the device count. Vectors, and weights with no
    such axis, are replicated.
    """
    mesh = jax.sharding.get_abstract_mesh()
    divisible = [axis for axis, size in enumerate(shape) if size % math.prod(mesh.axis_sizes) == 0]
    if mesh.empty or len(shape) < 2 or not divisible:
        return (None,) * len(shape)
    longest = max(divisible, key=lambda axis: shape[axis])
    return tuple(mesh.axis_names if axis == longest else None for axis in range(len(shape)))


def annotate(module: nnx.Module) -> None:
    """Gives the `sliced` sharding to each parameter that has none. The optimizer's state follows it."""
    for _, node in nnx.iter_graph(module):
        if type(node) is not nnx.Param or node.get_metadata().get("out_sharding"):
            continue
        spec = sliced(node.shape)
        if any(spec):
            node.set_metadata(out_sharding=spec)


def gathered(tree: Tree) -> Tree:
    """Gathers weights onto every device. Left alone, XLA might move the activations to them instead."""
    return tree if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(tree, P())


def shard_rows(x: Array) -> Array:
    """Splits the first axis of x over all devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, P(mesh.axis_names))
