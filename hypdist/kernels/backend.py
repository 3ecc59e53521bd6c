"""What a backend is. Each has a package: `xla`, `gpu` and `tpu`."""

from __future__ import annotations

import abc
import dataclasses

from jax import Array

from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula, Gradients, Linearized, Planes, Queries, Ranked, Ranking, Summary


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Evaluates a `Formula` on a block of rows × classes.

    In every method, `ids` has each class's global id, or −1 for padding.
    """

    block: Shape
    """The rows and classes that each call of a method below is given."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The value of the loss's `implementation` argument that selects this backend."""

    @property
    def tile(self) -> Shape:
        """The value of the loss's `tile` argument that selects this backend's tile size."""
        return self.block

    @property
    def tracks_varying_axes(self) -> bool:
        """Whether it can run under `shard_map`'s `check_vma`."""
        return True

    @property
    def keeps_products(self) -> bool:
        """Whether the forward pass stores `Formula.spatial`, so that the backward one need not repeat it."""
        return False

    @property
    def linearizes(self) -> bool:
        """Whether the rows' gradient comes from `linearize`, in the forward pass, not from `gradients`."""
        return False

    def spelled(self, formula: Formula) -> Formula:
        """A `Formula` with the same mathematics, written so that this backend's compiler makes it fast."""
        return formula

    @abc.abstractmethod
    def summarize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Summary:
        """The forward pass over one block: each row's `Summary` of these classes."""

    def linearize(self, formula: Formula, queries: Queries, planes: Planes, ids: Array) -> Linearized:
        """`summarize`, plus the summary's derivatives with respect to the rows if `linearizes` is true."""
        return Linearized(self.summarize(formula, queries, planes, ids), None, None)

    @abc.abstractmethod
    def gradients(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, cotangent: Summary
    ) -> Gradients:
        """The backward pass over one block, given the cotangent of the rows' `Summary`."""

    def rank(
        self, formula: Formula, queries: Queries, planes: Planes, ids: Array, best: Ranking, summarize: bool
    ) -> tuple[Ranking, Summary]:
        """Merges this block's classes into `best`, each row's top k of the earlier blocks.

        Also returns this block's summary, which is meaningful only if `summarize` is true.
        """
        raise NotImplementedError(f"{self.name} has no top-k")

    def pick(self, formula: Formula, queries: Queries, planes: Planes, positions: Array) -> Array:
        """Each row's logits at its `positions` in the block, bit for bit as `count_ahead` computes them.

        No position is as large as `positions.size`.
        """
        raise NotImplementedError(f"{self.name} has no label ranks")

    def count_ahead(
        self, formula: Formula, queries: Queries, planes: Planes, real: Array, ranked: Ranked
    ) -> Array:
        """For each label, how many of the block's classes are ahead of it, as `label_ranks` defines that.

        `ranked` gives classes by their positions in the block. `real` is false for padding.
        """
        raise NotImplementedError(f"{self.name} has no label ranks")
