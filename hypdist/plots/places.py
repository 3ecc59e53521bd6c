"""Gives each of a head's classes a position in hyperbolic space, and projects it onto the Poincaré disk."""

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

MEDIAN_RADIUS = 2.0  # Where `places` puts the median class of a Busemann or hyperplane head.


class Places(NamedTuple):
    """The classes' positions, in polar coordinates."""

    radii: np.ndarray  # (classes,): √c · the distance from the origin. Infinity is the disk's rim.
    directions: np.ndarray  # (classes, dim), of length 1
    meaning: str  # A sentence for the caption, which says what a dot stands for.


def places(head: Head, ids: np.ndarray, c: ArrayLike) -> Places:
    """Chooses the point at which to draw each of the classes `ids`, at curvature −c.

    A distance head's classes are points already. A Euclidean head's are only directions, and go on the rim.

    A Busemann or hyperplane head's class has no point of its own: its logit keeps growing in one direction.
    It is drawn at the point nearest the origin where its logit reaches a threshold. All classes share that
    threshold, `level`, which is chosen to put the median class at `MEDIAN_RADIUS`. A hyperplane head's
    `clamping_factor`, which caps its logits, is ignored here.
    """
    weights = head.take(jnp.asarray(ids)).get_weights()
    classes_first = {name: jnp.moveaxis(weights[name], axis, 0) for name, axis in head.class_dims.items()}
    # Every head writes a class's logit as scale · link(X · W) + offset; see `Head`. X is a point of the unit
    # hyperboloid, W = (time, space), and X · W is the plain dot product. `planes` holds W, scale and offset.
    planes = jax.device_get(planes_in(head, classes_first, jnp.asarray(c, jnp.float32)))
    time, space, scale, offset = (np.asarray(part, np.float64) for part in planes)
    length = np.maximum(np.linalg.norm(space, axis=1), MIN_NORM)
    # The direction in which the logit grows fastest from the origin. Distance and Busemann heads have a
    # negative scale, so theirs is opposite to `space`.
    directions = (np.sign(scale) / length)[:, None] * space

    if isinstance(head.link, Acosh):  # A distance head, for which length = sinh(radius).
        return Places(np.arcsinh(length), directions, "A dot is a class's own point.")
    if isinstance(head.link, Logarithm):  # A Busemann head.
        # At radius ρ in the class's direction, the logit is offset − scale · ρ.
        level = np.median(offset - scale * MEDIAN_RADIUS)
        radii = (offset - level) / scale
    elif isinstance(head.link, Asinh):  # A hyperplane head.
        # At radius ρ in the class's direction, the logit is offset + scale · asinh(size · sinh(ρ − shift)).
        # `size` is W's Minkowski norm, and `shift` is the hyperplane's signed distance from the origin.
        size = np.sqrt(np.maximum(length**2 - time**2, MIN_NORM**2))
        shift = np.arcsinh(-time / size)
        level = np.median(offset + scale * np.arcsinh(size * np.sinh(MEDIAN_RADIUS - shift)))
        # Solve logit = level for ρ. The clip keeps sinh from overflowing when a class's scale is tiny.
        link_at_level = np.clip((level - offset) / scale, -100, 100)
        radii = shift + np.arcsinh(np.sinh(link_at_level) / size)
    else:
        meaning = "This head is Euclidean, so a dot on the rim shows only the direction of a class."
        return Places(np.full(len(ids), np.inf), directions, meaning)
    meaning = f"A dot is the point nearest the centre where a class's logit reaches {level:.3g}."
    # A negative radius means that the logit already exceeds `level` at the origin, so the dot goes there.
    return Places(np.maximum(radii, 0), directions, meaning)


def on_disk(found: Places, groups: Sequence[str | None] = ()) -> tuple[np.ndarray, str]:
    """Returns the classes' points (classes, 2) on the unit Poincaré disk, and a caption on their accuracy.

    `found` is the result of `places`. Each class keeps its distance from the origin. Above dim 2, its angle
    comes from projecting its direction onto a plane through the origin.

    `groups` names each class's group, which the picture shows as a colour; None counts as one more group.
    With three or more groups, the plane is the one in which their mean directions vary most. Otherwise it
    is the one that fits the directions themselves best: their principal plane, without centring.
    """
    directions, dim = found.directions, found.directions.shape[1]
    if dim <= 2:
        projected = np.pad(directions, [(0, 0), (0, 2 - dim)])
        note = f"At dim {dim} the picture is exact."
    else:
        group_names = [name or "" for name in groups]
        _, group_of_class, sizes = np.unique(group_names, return_inverse=True, return_counts=True)
        if len(sizes) >= 3:  # Two means would define only a line.
            sums = np.zeros((len(sizes), dim))
            np.add.at(sums, group_of_class, directions)
            group_means = sums / sizes[:, None]
            # One row for each class, so that a group's weight in the fit is its size.
            to_fit = group_means[group_of_class] - directions.mean(axis=0)
            plane_name = "the plane that sets the colours furthest apart"
        else:
            to_fit = directions
            plane_name = "the directions' principal plane"
        _, eigenvectors = np.linalg.eigh(to_fit.T @ to_fit)  # Columns, by ascending eigenvalue.
        top_two = eigenvectors[:, ::-1][:, :2]
        projected = directions @ top_two
        note = (
            f"Distance from the centre is exact. Angles are projected from dim {dim} onto {plane_name}, "
            f"which keeps {np.sum(projected**2) / len(projected):.0%} of their squared length."
        )
    angles = np.arctan2(projected[:, 1], projected[:, 0])
    return np.tanh(found.radii / 2)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1), note
