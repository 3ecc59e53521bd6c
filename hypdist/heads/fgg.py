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
from hypdist.sharding.draws import Draw
from hypdist.sharding.layout import Axes
from hypdist.sharding.mesh import MODEL


class FGGLorentzMLR(Head):
    """The head of Klis et al. 2026: logit = asinh(√c ⟨x, V⟩) / √c, for a normal V that is not normalised.

    It takes hyperboloid points, `in_features` wide with time, and computes in their type, float32 at
    least. `kernel` is (in_features − 1, classes) and `bias` (classes,). `reset_params` draws the kernel:
    "mlr" normal with variance 5/in_features, "default" uniform within ±in_features^−½.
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
        self.reset_params, self.init_bias, self.eps = reset_params, init_bias, eps
        draw = (
            Draw("normal", (5 / in_features) ** 0.5)
            if reset_params == "mlr"
            else Draw("uniform", in_features**-0.5)
        )
        self.kernel = self.class_param("kernel", draw, (self.dim,), rngs, param_dtype)
        self.bias = self.class_param("bias", Draw("constant", init_bias), (), rngs, param_dtype)

    def points(self, x: Array, c: Array) -> unit.Points:
        return Hyperboloid(c.dtype).to_unit(x, c)

    def from_activations(self, v: Array, c: Array) -> Array:
        manifold = Hyperboloid(c.dtype)
        return manifold.expmap_0(tangent_at_origin(manifold, v), c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        # Classes last, as stored. The transposes then cancel or fold into products, and none is carried out.
        z, s = rows["kernel"].T, jnp.sqrt(c)
        square = jnp.sum(z * z, axis=0)
        length = jnp.sqrt(square + self.eps)
        time, stretch = unit.hyperplane(-s * rows["bias"] * (square / (square + self.eps)) / length)
        return Planes(length * time, (stretch * z).T, jnp.ones_like(time) / s, jnp.zeros_like(time))


class FGGSpec(HyperbolicSpec):
    module = FGGLorentzMLR

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        # Its hyperplane lies at bias / |z|, so a short row would start far from every input.
        return FGGLorentzMLR(self.dim + 1, classes, rngs=rngs, init_bias=0.5 * self.init_scale)
