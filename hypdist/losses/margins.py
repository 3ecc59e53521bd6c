"""Margins: in training, a row's own class must win with a handicap."""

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
    size: float = 0.0
    kind: MarginKind = "angular"

    def __post_init__(self) -> None:
        require_choice("margin_kind", self.kind, get_args(MarginKind))
        if not 0 <= self.size < (math.pi if self.kind == "angular" else math.inf):
            raise UsageError(f"margin must be 0 or more, and an angle below π, not {self.size}")

    def logit(self, link: Link, points: Points, own: Planes) -> Array:
        """Each row's, for its own class."""
        space, handicap = own.space, jnp.asarray(self.size, own.scale.dtype)
        if self.size and self.kind == "angular":
            points, space, handicap = self._turned(points, own)
        logit = own.scale * link.paired(points, own.time, space) + own.offset
        return logit - jnp.abs(own.scale) * handicap if self.size else logit

    def _turned(self, points: Points, own: Planes) -> tuple[Points, Array, Array]:
        """The pair in its own plane, with the class turned away. A turn past π would bring it back."""
        side = jnp.where(own.scale < 0, -1, 1)[:, None]  # Where the link is a distance, less is better.
        reach, length = norm(points.space), norm(own.space)
        u, v = points.space / reach, side * own.space / length
        angle = 2 * jnp.arctan2(norm(u - v), norm(u + v)) + self.size
        beyond = jnp.where(angle > jnp.pi, angle - jnp.pi, 0)
        turned = side * length * jnp.hstack([jnp.cos(angle - beyond), jnp.sin(angle - beyond)])
        return (
            points._replace(space=jnp.hstack([reach, jnp.zeros_like(reach)])),
            turned,
            1 - jnp.cos(beyond[:, 0]),
        )
