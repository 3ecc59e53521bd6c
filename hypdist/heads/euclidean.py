"""The Euclidean baselines, in the form of the hyperbolic heads. They ignore c."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.errors import require_positive
from hypdist.heads.base import Head
from hypdist.heads.spec import HeadSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Identity
from hypdist.kernels.tile import Planes
from hypdist.manifolds.unit import Points
from hypdist.manifolds.vectors import norm
from hypdist.parts import Statistics
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class EuclideanHead(Head):
    """A head for plain vectors, computed in their type, float32 at least. It has no time coordinate."""

    link = Identity()

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        super().__init__(in_dim, out_dim, class_axis=class_axis)
        self.kernel = self.class_param(
            "kernel", Initializer("normal", in_dim**-0.5), (in_dim,), rngs, param_dtype
        )
        if "bias" in self.class_dims:
            self.bias = self.class_param("bias", Initializer("constant", 0), (), rngs, param_dtype)

    def points(self, x: Array, c: Array) -> Points:
        # X = (0, x). `gap` has a meaning only on the hyperboloid, and c only gives the compute type.
        zeros = jnp.zeros_like(x[:, :1], c.dtype)
        return Points(time=zeros, space=x.astype(c.dtype), gap=zeros)

    def from_activations(self, v: Array, c: Array) -> Array:
        return v


class LinearHead(EuclideanHead):
    """The ordinary linear classifier, as a Euclidean baseline: logit = x · z + bias.

    z is the class's row of `kernel`. It computes in the input's type, float32 at least, and ignores c.

    Args:
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The weights, (out_dim, in_dim). This is the transpose of `nnx.Linear`'s kernel.
        bias: The biases, (out_dim,).

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from hypdist.heads import LinearHead
        >>> head = LinearHead(2, 2, rngs=nnx.Rngs(0))
        >>> head.set_weights({"kernel": np.eye(2), "bias": np.array([0.0, 10.0])})
        >>> head(np.array([3.0, 4.0])).tolist()
        [3.0, 14.0]
    """

    def planes(self, rows: Rows, c: Array) -> Planes:
        offset = rows["bias"]
        return Planes(
            time=jnp.zeros_like(offset), space=rows["kernel"], scale=jnp.ones_like(offset), offset=offset
        )


class CosineHead(EuclideanHead):
    """A normalised linear classifier, as a Euclidean baseline: logit = scale · x · z / (|x| |z|).

    z is the class's row of `kernel`. It computes in the input's type, float32 at least, and ignores c.

    Args:
        in_dim: The width of the input.
        out_dim: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        scale: A fixed, positive factor on the cosines: the inverse of a temperature.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: Each class's direction, (out_dim, in_dim).

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from hypdist.heads import CosineHead
        >>> head = CosineHead(2, 2, rngs=nnx.Rngs(0), scale=10.0)
        >>> head.set_weights({"kernel": np.eye(2)})
        >>> print(np.asarray(head(np.array([3.0, 4.0]))).round(2))
        [6. 8.]
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0}

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        scale: float = 16.0,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        require_positive(scale=scale)
        super().__init__(in_dim, out_dim, rngs=rngs, param_dtype=param_dtype, class_axis=class_axis)
        self.scale = scale

    def points(self, x: Array, c: Array) -> Points:
        x = x.astype(c.dtype)
        return super().points(x / norm(x), c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        z = rows["kernel"]
        zeros = jnp.zeros_like(z[:, 0])
        return Planes(time=zeros, space=(1 / norm(z)) * z, scale=zeros + self.scale, offset=zeros)


class LinearSpec(HeadSpec):
    module = LinearHead


class CosineSpec(HeadSpec):
    module = CosineHead

    def logit_gap(self, radius: float) -> float:
        # The cosine is 1 along the class's vector and 0 at a right angle, so the gap is `CosineHead`'s
        # `scale`, which the trainer leaves at its default.
        return 16.0

    def unused(self, data: Statistics) -> dict[str, str]:
        return dict.fromkeys(("input_scale", "max_norm"), "the cosine head ignores its input's length")
