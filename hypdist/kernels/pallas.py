"""What the GPU and TPU kernels share: a block is cut into stacks of tiles, which one launch walks."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Shape, stack, stack_cotangent, stack_queries, unstack
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary
from hypdist.sharding.layout import Tree


@dataclasses.dataclass(frozen=True)
class Pallas(Backend):
    """A fused kernel: a tile's logits never leave the chip's fast memory."""

    tile: Shape
    interpret: Any = False
    """As for `pallas_call`."""

    @property
    def tracks_varying_axes(self) -> bool:
        return self.interpret is not True

    def width(self, dim: int) -> int:
        """The width to which the kernel needs `dim` padded."""
        return dim

    @abc.abstractmethod
    def launch_summary(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        """`summarize`, with every argument and result stacked by tile."""

    @abc.abstractmethod
    def launch_gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        """`gradients`, with every argument and result stacked by tile."""

    def _stacks(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array
    ) -> tuple[Queries, Planes, Array]:
        dim = queries.space.shape[1]

        def operand(space: Array) -> Array:
            space = jnp.pad(space, [(0, 0), (0, self.width(dim) - dim)])
            return space.astype(jnp.bfloat16) if formula.precision == "bfloat16" else space

        return (
            stack_queries(queries._replace(space=operand(queries.space)), self.tile.rows),
            stack(planes._replace(space=operand(planes.space)), self.tile.classes),
            stack(ids, self.tile.classes, fill=-1),
        )

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        summary = self.launch_summary(formula, *self._stacks(formula, queries, planes, ids))
        return unstack(summary, len(queries.time))

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        stacks = self._stacks(formula, queries, planes, ids)
        gradients = self.launch_gradients(formula, *stacks, stack_cotangent(cotangent, self.tile.rows))
        batch, dim = queries.space.shape
        d_time, d_space = unstack((gradients.time, gradients.space), batch)
        d_planes = unstack(gradients.planes, len(ids))
        return Gradients(d_time, d_space[:, :dim], d_planes._replace(space=d_planes.space[:, :dim]))


def result_like(tree: Tree, typed: Array) -> Tree:
    """Results with the shapes of `tree`, and the dtype and `shard_map` axes of `typed`."""
    axes = jax.typeof(typed).manual_axis_type
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, typed.dtype, manual_axis_type=axes), tree
    )


def load(refs: Tree, index: object = ...) -> Tree:
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: object, values: object, index: object = ...) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value
