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
from hypdist.sharding.draws import Initializer


class BusemannHead(HyperbolicHead):
    """What the two Busemann heads share: logit = bias − exp(log_scale) · B(x).

    A class is the point at infinity in the direction of its row of `kernel`. B is that point's Busemann
    function: how much further x is from it than the origin is. The level sets of B are the horospheres.
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0, "log_scale": 0, "bias": 0}
    link = Logarithm()

    def create_parameters(self, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.kernel = self.class_param(
            "kernel", Initializer("normal", self.dim**-0.5), (self.dim,), rngs, dtype
        )
        self.bias = self.class_param("bias", Initializer("constant", 0), (), rngs, dtype)
        # Each scale starts as its row's length. Copying `bias` gives `log_scale` its sharding annotation.
        self.log_scale = self.bias.replace(_log_length(self.kernel[...]))

    def planes(self, rows: Rows, c: Array) -> Planes:
        # W = (1, −z/|z|), so that B(x) = ln(X · W) / √c.
        z, offset = rows["kernel"], rows["bias"]
        return Planes(
            time=jnp.ones_like(offset),
            space=(-1 / norm(z)) * z,
            scale=-jnp.exp(rows["log_scale"]) / jnp.sqrt(c),
            offset=offset,
        )


@jax.jit
def _log_length(kernel: Array) -> Array:
    """The logarithm of each row's length, and 0 for the rows of zeros that are padding."""
    length = jnp.linalg.norm(kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32)), axis=1)
    return jnp.log(jnp.where(length > 0, length, 1)).astype(kernel.dtype)


class HypRegressionPoincareBusemann(BusemannHead):
    """The Busemann head on the Poincaré ball (Chen et al. 2026).

    A class is a point at infinity, in the direction ẑ of its row of `kernel`. Its logit grows as x moves
    that way:

        logit = bias − exp(log_scale) · B(x),    B(x) = ln(|ẑ − √c x|² / (1 − c|x|²)) / √c

    Args:
        manifold_module: A `Poincare`. Its `dtype` is the compute type.
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The directions, (out_dim, in_dim).
        log_scale: The logarithm of each class's scale, (out_dim,).
        bias: Each class's logit at the origin, (out_dim,).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionPoincareBusemann
        >>> from hypdist.manifolds import Poincare
        >>> head = HypRegressionPoincareBusemann(Poincare(), 4, 10, rngs=nnx.Rngs(0))
        >>> head(jnp.full((2, 4), 0.1), c=1.0).shape
        (2, 10)
    """

    model = Poincare


class HypRegressionHyperboloidBusemann(BusemannHead):
    """The Busemann head on the hyperboloid (Chen et al. 2026).

    A class is a point at infinity, in the direction ẑ of its row of `kernel`. Its logit grows as
    x = (x₀, x_s) moves that way:

        logit = bias − exp(log_scale) · B(x),    B(x) = ln(√c (x₀ − x_s · ẑ)) / √c

    Args:
        manifold_module: A `Hyperboloid`. Its `dtype` is the compute type.
        in_dim: The width of the input, including its time coordinate.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        input_space: "manifold" to take points, or "tangent" to take tangent vectors at the origin, whose
            time coordinate is ignored.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The directions, (out_dim, in_dim − 1).
        log_scale: The logarithm of each class's scale, (out_dim,).
        bias: Each class's logit at the origin, (out_dim,).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import HypRegressionHyperboloidBusemann, lift
        >>> from hypdist.manifolds import Hyperboloid
        >>> head = HypRegressionHyperboloidBusemann(Hyperboloid(), 5, 10, rngs=nnx.Rngs(0))
        >>> x = lift(head, jnp.ones((2, 4)))
        >>> x.shape, head(x).shape
        ((2, 5), (2, 10))
    """

    model = Hyperboloid


class PoincareBusemannSpec(HyperbolicSpec):
    module: ClassVar[type[BusemannHead]] = HypRegressionPoincareBusemann

    def logit_gap(self, radius: float) -> float:
        # At c = 1, −B is the radius along the class's direction, and −ln cosh(radius) at a right angle to it.
        return radius + self.unit_length * math.log(math.cosh(radius / self.unit_length))


class HyperboloidBusemannSpec(PoincareBusemannSpec):
    module = HypRegressionHyperboloidBusemann
