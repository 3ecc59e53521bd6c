"""What a backend is. Each has a package: `xla`, `gpu` and `tpu`."""

from __future__ import annotations

import abc
import dataclasses

from jax import Array

from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula, Gradients, Linearized, Planes, Queries, Ranking, Summary


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Evaluates a `Formula` on a block of rows × classes.

    In every method, `ids` has each class's global id, or −1 for padding.
    """

    block: Shape
    """How much `stream` hands over in one call."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The `implementation` that asks for it."""

    @property
    def tile(self) -> Shape:
        """The `tile` that asks for it."""
        return self.block

    @property
    def tracks_varying_axes(self) -> bool:
        """Whether it can run under `shard_map`'s `check_vma`."""
        return True

    @property
    def keeps_products(self) -> bool:
        """Whether the forward pass keeps its matrix products, which spares the backward pass one in three."""
        return False

    @property
    def linearizes(self) -> bool:
        """Whether the rows' gradient comes from `linearize`, in the forward pass, not from `gradients`."""
        return False

    def spelled(self, formula: Formula) -> Formula:
        """The same mathematics, as this backend's compiler likes it."""
        return formula

    @abc.abstractmethod
    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary: ...

    def linearize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Linearized:
        """`summarize`, with the sums' derivatives if this backend `linearizes`."""
        return Linearized(self.summarize(formula, queries, planes, ids), None, None)

    @abc.abstractmethod
    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients: ...

    def rank(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, best: Ranking, summarize: bool
    ) -> tuple[Ranking, Summary]:
        """`best`, of the classes before these, brought up to date; and if asked, the summary of these."""
        raise NotImplementedError(f"{self.name} has no top-k")
