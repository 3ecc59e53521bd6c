"""The fast and geometrically grounded Lorentz head."""

from __future__ import annotations

from typing import ClassVar, Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from hypdist.errors import require_choice, require_positive
from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import tangent_at_origin
from hypdist.heads.spec import HyperbolicSpec
from hypdist.kernels.blocks import Rows
from hypdist.kernels.links import Asinh
from hypdist.kernels.tile import Planes
from hypdist.manifolds import Hyperboloid, unit
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.sharding.draws import Initializer
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class FGGLorentzMLR(Head):
    """The fast and geometrically grounded Lorentz head (Klis et al. 2026).

    It takes points x = (x₀, x_s) of the hyperboloid. With a class's column z of `kernel` and its `bias` r,

        logit = asinh(√c (cosh t · x_s · z − n sinh t · x₀)) / √c,    n² = |z|² + eps,  t = −√c r |z|² / n³

    Apart from `eps`, n is |z| and t is −√c r / |z|: the class is a hyperplane at distance |r| / |z| from the
    origin. The length of z multiplies the argument of the asinh; in the other hyperplane heads it multiplies
    the result. The head has no manifold argument, and computes in the input's type, float32 at least.

    Args:
        in_features: The width of the input, including its time coordinate.
        num_classes: The number of classes, over all devices.
        rngs: The random streams that initialise the parameters.
        reset_params: How `kernel` is initialised: "mlr" is normal with variance 5 / in_features, and
            "default" uniform within ±1 / √in_features.
        init_bias: The initial value of every bias.
        eps: Added to |z|², so that a column of zeros has a finite logit and gradient.
        param_dtype: The type that the parameters are stored in.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them.

    Attributes:
        kernel: The normals, (in_features − 1, num_classes). Unlike in the other heads, classes come last.
        bias: The biases, (num_classes,).

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from hypdist.heads import FGGLorentzMLR, lift
        >>> head = FGGLorentzMLR(5, 10, rngs=nnx.Rngs(0))
        >>> x = lift(head, jnp.ones((2, 4)))
        >>> head.kernel.shape, head(x).shape
        ((4, 10), (2, 10))
    """

    class_dims: ClassVar[dict[str, int]] = {"kernel": 1, "bias": 0}
    link = Asinh()

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        rngs: nnx.Rngs,
        reset_params: Literal["mlr", "default"] = "mlr",
        init_bias: float = 0.5,
        eps: float = 1e-7,
        param_dtype: DTypeLike = jnp.float32,
        class_axis: Axes = MODEL,
    ) -> None:
        require_choice("reset_params", reset_params, ("mlr", "default"))
        require_positive(eps=eps)
        super().__init__(in_features, num_classes, time_entries=1, class_axis=class_axis)
        self.reset_params = reset_params
        self.init_bias = init_bias
        self.eps = eps
        if reset_params == "mlr":
            draw = Initializer("normal", (5 / in_features) ** 0.5)
        else:
            draw = Initializer("uniform", in_features**-0.5)
        self.kernel = self.class_param("kernel", draw, (self.dim,), rngs, param_dtype)
        self.bias = self.class_param("bias", Initializer("constant", init_bias), (), rngs, param_dtype)

    def points(self, x: Array, c: Array) -> unit.Points:
        return Hyperboloid(c.dtype).to_unit(x, c)

    def from_activations(self, v: Array, c: Array) -> Array:
        manifold = Hyperboloid(c.dtype)
        return manifold.expmap_0(tangent_at_origin(manifold, v), c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # W = (−n sinh t, cosh t · z), with n and t as in the class's docstring.
        # `rows` has classes first, but `kernel` is stored with classes last. Working in the stored order lets
        # XLA cancel each transpose or fold it into a product, so that none is carried out.
        z = rows["kernel"].T
        sqrt_c = jnp.sqrt(c)
        square = jnp.sum(z * z, axis=0)
        n = jnp.sqrt(square + self.eps)
        t = -sqrt_c * rows["bias"] * (square / (square + self.eps)) / n
        minus_sinh_t, cosh_t = unit.hyperplane(t)
        return Planes(
            time=n * minus_sinh_t,
            space=(cosh_t * z).T,
            scale=jnp.ones_like(t) / sqrt_c,
            offset=jnp.zeros_like(t),
        )


class FGGSpec(HyperbolicSpec):
    module = FGGLorentzMLR

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        # A hyperplane lies at distance bias / |z| from the origin. `build` multiplies z by `init_scale`, so
        # the bias is scaled to match; otherwise a small `init_scale` would put it far from every input.
        return FGGLorentzMLR(self.dim + 1, classes, rngs=rngs, init_bias=0.5 * self.init_scale)
