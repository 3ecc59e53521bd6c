"""Heads whose logit is a signed distance to a horosphere."""

from __future__ import annotations

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Logarithm
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid, Poincare
from hypdist.manifolds.vectors import norm
from hypdist.sharding.draws import Draw


class BusemannHead(HyperbolicHead):
    """logit = bias − exp(log_scale) · B(x), where B is the Busemann function of the ideal point ẑ.

    z is a row of `kernel` (classes, dim); `log_scale` and `bias` are (classes,). The arguments are those
    of `ClampedHead`, without the clamp.
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0, "log_scale": 0, "bias": 0}
    link = Logarithm()

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.kernel = self.class_param("kernel", Draw("normal", self.dim**-0.5), (self.dim,), rngs, dtype)
        self.bias = self.class_param("bias", Draw("constant", 0), (), rngs, dtype)
        self.log_scale = self.bias.replace(_log_length(self.kernel[...]))

    def planes(self, rows: Rows, c: Array) -> Planes:
        z, offset = rows["kernel"], rows["bias"]
        return Planes(
            jnp.ones_like(offset), (-1 / norm(z)) * z, -jnp.exp(rows["log_scale"]) / jnp.sqrt(c), offset
        )


@jax.jit
def _log_length(kernel: Array) -> Array:
    """ln |row|, and 0 for the padding's rows of zeros."""
    length = jnp.linalg.norm(kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32)), axis=1)
    return jnp.log(jnp.where(length > 0, length, 1)).astype(kernel.dtype)


class HypRegressionPoincareBusemann(BusemannHead):
    """The Busemann head on the Poincaré ball (Chen et al. 2026)."""

    model = Poincare


class HypRegressionHyperboloidBusemann(BusemannHead):
    """The Busemann head on the hyperboloid (Chen et al. 2026)."""

    model = Hyperboloid


class PoincareBusemannSpec(HyperbolicSpec):
    module: ClassVar[type[BusemannHead]] = HypRegressionPoincareBusemann

    def contrast(self, radius: float) -> float:
        return radius + self.unit_length * math.log(math.cosh(radius / self.unit_length))


class HyperboloidBusemannSpec(PoincareBusemannSpec):
    module = HypRegressionHyperboloidBusemann
