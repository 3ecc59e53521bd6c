"""The tile's mathematics, respelled where XLA's CPU compiler makes the plain spelling slow."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from hypdist.kernels import polynomials
from hypdist.kernels.tile import Formula, Planes, Queries


class CpuFormula(Formula):
    def log(self, x: Array) -> Array:
        return polynomials.log(x)

    def argument_gradients(
        self, queries: Queries, planes: Planes, d_a: Array
    ) -> tuple[Array, Array, Array, Array]:
        # A weighted sum would first write its weights out to the size of the tile; a product does not.
        d_time, d_space = d_a @ planes.time, self.product(d_a, planes.space, (1, 0), d_a.dtype)
        rows, dim = queries.space.shape
        if self.precision == "bfloat16" or 2 * dim > rows:
            return d_time, d_space, queries.time @ d_a, self.product(d_a, queries.space, (0, 0), d_a.dtype)
        # Contracting the tile's first axis is up to three times slower than its second. So form the
        # transpose of dW, and turn that with an identity matrix: XLA would fold a plain transpose
        # back into the product, or into the strided reads of every later loop.
        d_w = self.product(jnp.concatenate([queries.space.T, queries.time[None]]), d_a, (1, 0), d_a.dtype)
        return (
            d_time,
            d_space,
            d_w[-1],
            self.product(d_w, jnp.eye(dim + 1, dim, dtype=d_a.dtype), (0, 0), d_a.dtype),
        )
