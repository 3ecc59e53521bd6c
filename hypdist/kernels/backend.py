"""What a back end is, and the XLA one that runs everywhere."""

from __future__ import annotations

import abc
import dataclasses

from jax import Array

from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula, Gradients, Planes, Queries, Summary


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Evaluates `Formula.summarize` and `Formula.gradients` on a block of rows × classes."""

    block: Shape
    """How much `stream` hands over in one call."""

    @property
    def tracks_varying_axes(self) -> bool:
        """Whether it can run under `shard_map`'s `check_vma`."""
        return True

    @property
    def keeps_products(self) -> bool:
        """Whether the forward pass keeps its matrix products, which spares the backward pass one in three."""
        return False

    @abc.abstractmethod
    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary: ...

    @abc.abstractmethod
    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients: ...


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    """A block is one tile, which XLA fuses as it can."""

    keeps_products: bool = False

    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        return formula.summarize(queries, planes, ids)

    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        return formula.gradients(queries, planes, ids, cotangent)
