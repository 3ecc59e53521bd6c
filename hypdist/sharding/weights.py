"""Fully sharded data parallelism: each device keeps a slice of a weight, and gathers it only to use it."""

from __future__ import annotations

import math

import jax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.sharding.layout import Axes, Tree

LARGE = 2**22
"""A user's encoder with more numbers than this is sharded, where it does not say how."""


def sliced(shape: tuple[int, ...]) -> tuple[Axes, ...]:
    """Over all devices, along a matrix's longest axis that they divide. Vectors stay whole."""
    mesh = jax.sharding.get_abstract_mesh()
    even = [axis for axis, size in enumerate(shape) if size % math.prod(mesh.axis_sizes) == 0]
    chosen = max(even, key=shape.__getitem__) if len(shape) > 1 and even and not mesh.empty else None
    return tuple(mesh.axis_names if axis == chosen else None for axis in range(len(shape)))


def annotate(module: nnx.Module) -> None:
    """Gives that layout to each of its parameters that has none. The optimizer's state follows."""
    for _, node in nnx.iter_graph(module):
        if (
            type(node) is nnx.Param
            and not node.get_metadata().get("out_sharding")
            and any(sliced(node.shape))
        ):
            node.set_metadata(out_sharding=sliced(node.shape))


def whole(tree: Tree) -> Tree:
    """On every device. Left alone, XLA might move the activations to the weights instead."""
    return tree if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(tree, P())


def by_rows(x: Array) -> Array:
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, P(mesh.axis_names))
