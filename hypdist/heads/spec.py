"""How the trainer builds and initialises each kind of head. A head's own spec is at the end of its file."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from hypdist.choices import Precision, TableType
from hypdist.heads.base import Head
from hypdist.heads.hyperbolic import HyperbolicHead
from hypdist.kernels.blocks import Rows
from hypdist.manifolds.parameters import LearnableCurvature
from hypdist.parts import Part


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec(Part):
    """The trainer's settings for a head, and the facts about its geometry that defaults are derived from.

    The methods here suit a head whose class is a row of `kernel`; other heads override them. A radius is a
    distance from the origin.
    """

    dim: int = 64
    """The width of the encoder's output, which `lift` turns into the head's input."""
    init_scale: float = 1.0
    """A factor on the initial class rows."""
    table_dtype: TableType = "float32"
    """The type that `kernel` is stored in."""
    input_scale: float = 1.0
    """Passed to `lift` as `scale`."""
    max_norm: float | None = 8.0
    """Passed to `lift`."""

    module: ClassVar[type[Head]]
    """The class of the head to build."""
    fast_precision: ClassVar[Precision] = "bfloat16"
    """The default precision of X · W on an accelerator: the cheapest that does not hurt this head."""
    inherited = ("dim",)  # A run that starts from a trained model takes its `dim`, unless the user gives one.

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        """Creates the head, for `build` to finish. Override it to pass the constructor more arguments."""
        return self._instance(classes, rngs=rngs)

    def _instance(self, classes: int, **options: object) -> Head:
        """Calls the head's constructor with the input width, the class count and the keywords `options`."""
        return self.module(self.dim, classes, **options)  # type: ignore[arg-type]

    def build(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        """Makes the head to train: calls `construct`, then applies `init_scale` and `table_dtype`."""
        head = self.construct(classes, curvature, rngs)
        # Only `kernel` is scaled and cast. Biases, and parameters that are points, stay as they are.
        if "kernel" in head.class_dims:
            if self.init_scale != 1:
                head.kernel[...] *= self.init_scale
            head.kernel.set_value(head.kernel[...].astype(self.table_dtype))
        return head

    def vectors(self, head: Head, rows: Rows, c: ArrayLike) -> Array:
        """Converts some classes' parameters to one vector each, (count, dim), in the space of activations.

        Activations that point along a class's vector give that class a high logit.
        """
        return rows["kernel"]

    def rows_of_vectors(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        """The inverse of `vectors`. It returns only the parameters that `vectors` reads, so no bias."""
        return {"kernel": vectors}

    def rows_pointing_at(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        """Like `rows_of_vectors`, with zeros for each of the other parameters. The class axis is first."""
        zeros = {}
        for name, class_dim in head.class_dims.items():
            shape_per_class = np.delete(getattr(head, name).shape, class_dim)
            zeros[name] = jnp.zeros((len(vectors), *shape_per_class))
        return zeros | self.rows_of_vectors(head, vectors, c)

    def new_curvature(self) -> float | LearnableCurvature:
        """Makes the c of a new model: a number, or a module if it is learned."""
        return 1.0

    @property
    def moves_points(self) -> bool:
        """Whether each step rewrites every class, even those that get no gradient.

        That happens when the classes are points and c is learned: the optimizer rescales them as c changes.
        """
        return False

    def logit_gap(self, radius: float) -> float:
        """A class's logit for an input along its vector, minus that for an input at a right angle to it.

        Both inputs lie at `radius`, the vector has length `row_length(radius)`, and any bias is 0. The
        trainer derives its default logit scale from this gap.
        """
        return radius

    def row_length(self, radius: float) -> float:
        """The length to give a class's vector when it is initialised from inputs at this radius."""
        return 1.0

    @property
    def unit_length(self) -> float:
        """The unit of radii: 1/√c, within which the space is nearly flat. It is 1 for a Euclidean head."""
        return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class HyperbolicSpec(HeadSpec):
    """The spec of a hyperbolic head.

    The trainer builds each `HyperbolicHead` with `input_space="tangent"`, not the constructor's default. Far
    from the origin, points of the Poincaré ball round to its boundary and can no longer be told apart, while
    tangent vectors still can.
    """

    curvature: float = 1.0
    learn_curvature: bool = False

    has_points: ClassVar[bool] = False
    """Whether one of the head's parameters is a point of the manifold for each class."""

    def _instance(self, classes: int, **options: object) -> Head:
        assert issubclass(self.module, HyperbolicHead)
        manifold = self.module.model()
        width = self.dim + manifold.time_entries
        return self.module(manifold, width, classes, input_space="tangent", **options)  # type: ignore[arg-type]

    def new_curvature(self) -> float | LearnableCurvature:
        return LearnableCurvature(self.curvature) if self.learn_curvature else self.curvature

    @property
    def moves_points(self) -> bool:
        return self.has_points and self.learn_curvature

    @property
    def unit_length(self) -> float:
        return self.curvature**-0.5
