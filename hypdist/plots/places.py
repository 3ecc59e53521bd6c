"""Where a head's classes lie, and how those places are brought into a plane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hypdist.heads.base import Head, planes_in
from hypdist.kernels.links import Acosh, Asinh, Logarithm
from hypdist.manifolds.vectors import MIN_NORM

MEDIAN_RADIUS = 2.0


class Places(NamedTuple):
    radii: np.ndarray  # (classes,): √c · the distance from the origin
    directions: np.ndarray  # (classes, dim), of length 1
    meaning: str


def places(head: Head, ids: np.ndarray, c: ArrayLike) -> Places:
    """A distance head's classes are points. A Euclidean head's are only directions, and go on the rim.

    Any other class is a family of level sets. Its place is the point nearest the origin at which its logit,
    without a clamp, reaches one level, common to all: the one that puts the median class at `MEDIAN_RADIUS`.
    """
    weights = head.take(jnp.asarray(ids)).get_weights()
    rows = {name: jnp.moveaxis(weights[name], dim, 0) for name, dim in head.class_dims.items()}
    planes = jax.device_get(planes_in(head, rows, jnp.asarray(c, jnp.float32)))
    time, space, scale, offset = (np.asarray(part, np.float64) for part in planes)
    length = np.maximum(np.linalg.norm(space, axis=1), MIN_NORM)
    directions = (np.sign(scale) / length)[:, None] * space

    if isinstance(head.link, Acosh):
        return Places(np.arcsinh(length), directions, "A dot is a class's own point.")
    if isinstance(head.link, Logarithm):  # Along its direction, the logit is offset + |scale| ρ.
        level = np.median(offset - scale * MEDIAN_RADIUS)
        radii = (offset - level) / scale
    elif isinstance(head.link, Asinh):  # There it is offset + scale · asinh(size · sinh(ρ − shift)).
        size = np.sqrt(np.maximum(length**2 - time**2, MIN_NORM**2))
        shift = np.arcsinh(-time / size)
        level = np.median(offset + scale * np.arcsinh(size * np.sinh(MEDIAN_RADIUS - shift)))
        radii = shift + np.arcsinh(np.sinh(np.clip((level - offset) / scale, -100, 100)) / size)
    else:
        meaning = "This head is Euclidean, so a dot on the rim shows only the direction of a class."
        return Places(np.full(len(ids), np.inf), directions, meaning)
    meaning = f"A dot is the point nearest the centre where a class's logit reaches {level:.3g}."
    return Places(np.maximum(radii, 0), directions, meaning)


def on_disk(found: Places, groups: Sequence[str | None] = ()) -> tuple[np.ndarray, str]:
    """Points (classes, 2) of the unit Poincaré disk, and what was lost on the way.

    `groups` has each class's group. Three or more of them set the plane of the projection.
    """
    directions, dim = found.directions, found.directions.shape[1]
    if dim <= 2:
        flat, lost = np.pad(directions, [(0, 0), (0, 2 - dim)]), f"At dim {dim} the picture is exact."
    else:
        _, group, sizes = np.unique([name or "" for name in groups], return_inverse=True, return_counts=True)
        fitted, plane = directions, "the directions' principal plane"
        if len(sizes) >= 3:
            np.add.at(sums := np.zeros((len(sizes), dim)), group, directions)
            fitted = (sums / sizes[:, None])[group] - directions.mean(axis=0)
            plane = "the plane that sets the colours furthest apart"
        flat = directions @ np.linalg.eigh(fitted.T @ fitted)[1][:, :-3:-1]
        lost = (
            f"Distance from the centre is exact. Angles are projected from dim {dim} onto {plane}, "
            f"which keeps {np.sum(flat**2) / len(flat):.0%} of their spread."
        )
    angles = np.arctan2(flat[:, 1], flat[:, 0])
    return np.tanh(found.radii / 2)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1), lost
