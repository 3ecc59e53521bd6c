"""What the trainer needs to know of a kind of head. Each head's own spec is at the end of its file."""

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
    """A head for `lift`ed activations of width `dim`."""

    dim: int = 64
    init_scale: float = 1.0
    table_dtype: TableType = "float32"
    input_scale: float = 1.0
    max_norm: float | None = 8.0

    module: ClassVar[type[Head]]
    fast_precision: ClassVar[Precision] = "bfloat16"
    """The fastest products on an accelerator that keep its accuracy."""
    inherited = ("dim",)

    def construct(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        """The head, as its constructor draws it."""
        return self._instance(classes, rngs=rngs)

    def _instance(self, classes: int, **options: object) -> Head:
        return self.module(self.dim, classes, **options)  # type: ignore[arg-type]

    def build(self, classes: int, curvature: float | LearnableCurvature, rngs: nnx.Rngs) -> Head:
        head = self.construct(classes, curvature, rngs)
        if "kernel" in head.class_dims:  # A class's few scalars, and any point, stay as they are.
            if self.init_scale != 1:
                head.kernel[...] *= self.init_scale
            head.kernel.set_value(head.kernel[...].astype(self.table_dtype))
        return head

    def vectors(self, head: Head, rows: Rows, c: ArrayLike) -> Array:
        """For each of these classes, the activations (count, dim) that it favours."""
        return rows["kernel"]

    def rows_of_vectors(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        """Undoes `vectors`, for the parameters that they decide."""
        return {"kernel": vectors}

    def rows_pointing_at(self, head: Head, vectors: Array, c: ArrayLike) -> Rows:
        """Whole rows, classes first, with these `vectors` and otherwise zeros."""
        shapes = {name: np.delete(getattr(head, name).shape, dim) for name, dim in head.class_dims.items()}
        zeros = {name: jnp.zeros((len(vectors), *shape)) for name, shape in shapes.items()}
        return zeros | self.rows_of_vectors(head, vectors, c)

    def new_curvature(self) -> float | LearnableCurvature:
        return 1.0

    @property
    def moves_points(self) -> bool:
        """Whether its classes are points, which a learned curvature moves at every step."""
        return False

    def logit_gap(self, radius: float) -> float:
        """How far a logit falls as an input at this radius turns a right angle away from its class."""
        return radius

    def row_length(self, radius: float) -> float:
        """Of a class's vector at the start, for inputs at this radius."""
        return 1.0

    @property
    def unit_length(self) -> float:
        """The radius at which curvature shows."""
        return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class HyperbolicSpec(HeadSpec):
    """Its head takes tangent input, which stays distinct however far out it lies."""

    curvature: float = 1.0
    learn_curvature: bool = False

    has_points: ClassVar[bool] = False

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
