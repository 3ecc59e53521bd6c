"""Margins, as in CosFace and ArcFace: in training, the logit of a row's label is lowered."""

from __future__ import annotations

import dataclasses
import math
from typing import get_args

import jax.numpy as jnp
from jax import Array

from hypdist.choices import MarginKind
from hypdist.errors import UsageError, require_choice
from hypdist.kernels.links import Link
from hypdist.kernels.tile import Planes
from hypdist.manifolds.unit import Points
from hypdist.manifolds.vectors import norm


@dataclasses.dataclass(frozen=True)
class Margin:
    """The size and kind of a margin. A size of 0 changes nothing."""

    size: float = 0.0
    kind: MarginKind = "angular"

    def __post_init__(self) -> None:
        require_choice("margin_kind", self.kind, get_args(MarginKind))
        if not 0 <= self.size < (math.pi if self.kind == "angular" else math.inf):
            raise UsageError(f"margin must be 0 or more, and an angle below π, not {self.size}")

    def logit(self, link: Link, points: Points, label_planes: Planes) -> Array:
        """Each row's logit for its label, with the margin applied. `label_planes` has one class a row."""
        time, space, scale, offset, *_ = label_planes
        penalty = jnp.asarray(self.size, scale.dtype)
        if self.size and self.kind == "angular":
            points, space, penalty = self._rotated(points, label_planes)
        logit = scale * link.paired(points, time, space) + offset
        return logit - jnp.abs(scale) * penalty if self.size else logit

    def _rotated(self, points: Points, label_planes: Planes) -> tuple[Points, Array, Array]:
        """Rotates each row's class away from its point by the margin, in the plane that the two span.

        A rotation past π would bring the class closer again, so it stops at π, and the excess becomes the
        additive penalty 1 − cos(excess). That is what the cosine would have regained.

        Returns:
            The points, the classes' spatial vectors and the penalty. The spatial parts of both are (rows, 2):
            coordinates in that plane, whose first axis runs along the point.
        """
        # With a negative scale, as when the logit is minus a distance, the class lies along −space.
        side = jnp.where(label_planes.scale < 0, -1, 1)[:, None]
        point_length, class_length = norm(points.space), norm(label_planes.space)
        u = points.space / point_length
        v = side * label_planes.space / class_length
        between = 2 * jnp.arctan2(norm(u - v), norm(u + v))  # arccos(u · v), but accurate near 0 and π.
        angle = between + self.size
        excess = jnp.where(angle > jnp.pi, angle - jnp.pi, 0)
        rotated = side * class_length * jnp.hstack([jnp.cos(angle - excess), jnp.sin(angle - excess)])
        points = points._replace(space=jnp.hstack([point_length, jnp.zeros_like(point_length)]))
        return points, rotated, 1 - jnp.cos(excess[:, 0])
