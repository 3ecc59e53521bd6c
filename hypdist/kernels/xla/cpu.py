"""The tile's mathematics, respelled where XLA's CPU compiler makes the plain spelling slow."""

from __future__ import annotations

from jax import Array, lax

from hypdist.kernels import polynomials
from hypdist.kernels.tile import Formula


class CpuFormula(Formula):
    def log(self, x: Array) -> Array:
        return polynomials.log(x)

    def exp(self, x: Array) -> Array:
        return polynomials.exp(x)

    def stored(self, tile: Array) -> Array:
        # XLA would compute it again for each reader, in one long chain of operations that a core cannot
        # overlap. Two short loops over a tile in cache take half the time.
        return lax.optimization_barrier(tile)

    # The weighted sums below are matrix-vector products. Given a multiplication and a sum, XLA would first
    # write the weights out to the size of the tile.

    @property
    def weighs_for_free(self) -> bool:
        return True

    def sum_rows(self, weights: Array, tile: Array) -> Array:
        return weights @ tile

    def sum_classes(self, weights: Array, tile: Array) -> Array:
        return tile @ weights
