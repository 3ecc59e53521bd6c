"""The terms of logit = scale · link(X · W) + offset as NumPy arrays, and how to get them from a model.

X and W each have `dim` space coordinates and one time coordinate, as on the hyperboloid. A Euclidean head
sets time to 0. X · W is the ordinary dot product: any Minkowski sign is already in W.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hypdist.data.features import EncoderInput, power_of_two
from hypdist.errors import UsageError
from hypdist.inference.links import LINKS
from hypdist.inference.programs import Snapshot, Structure
from hypdist.kernels import links, products
from hypdist.manifolds.unit import clamp_limit
from hypdist.model.module import Model

_BLOCK_NUMBERS = 2**21
"""About how many numbers of the head are copied to the host at a time."""

HostLink = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps products X · W and their rows' floors to link(X · W)."""


class HostPoints(NamedTuple):
    """Some rows' points X."""

    coordinates: np.ndarray
    """(rows, dim + 1): space, and then time."""
    floor: np.ndarray
    """(rows, 1): the least X · W that rounding can resolve. Log and acosh links raise lower ones to it."""

    def take(self, rows: np.ndarray | slice) -> HostPoints:
        return HostPoints(self.coordinates[rows], self.floor[rows])

    @property
    def at_origin(self) -> np.ndarray:
        """Which rows have no direction, as a text with no known term has none."""
        return np.count_nonzero(self.coordinates[:, :-1], axis=1) == 0


class HostPlanes(NamedTuple):
    """Some classes' W, scale and offset (`Planes`). The last two include the model's logit scale."""

    vectors: np.ndarray
    """(..., dim + 1): W's space, and then its time."""
    scale: np.ndarray
    offset: np.ndarray

    def take(self, ids: np.ndarray) -> HostPlanes:
        return HostPlanes(self.vectors.take(ids, axis=0), self.scale.take(ids), self.offset.take(ids))

    def logits(self, points: HostPoints, link: HostLink) -> np.ndarray:
        """(rows, classes). The classes are the same for all rows, or else have a leading axis of rows."""
        if self.vectors.ndim == 2:
            found = points.coordinates @ self.vectors.T
        else:
            found = (self.vectors @ points.coordinates[:, :, None])[..., 0]
        return self.scale * link(found, points.floor) + self.offset


def host_link(link: links.Link) -> HostLink:
    """What `link` computes, in NumPy."""
    if (name := type(link).__name__) not in LINKS:
        raise UsageError(f"an index cannot score this head's link, {name}; export without an index")
    plain = LINKS[name]
    if isinstance(link, links.Logarithm | links.Acosh):
        return lambda a, floor: plain(np.maximum(a, floor))
    if isinstance(link, links.Asinh) and link.clamping_factor:
        limit, beta = clamp_limit(link.clamping_factor, np.float32), link.smoothing_factor
        return lambda a, floor: plain(_clamped(a, limit, beta))
    return lambda a, floor: plain(a)


def _clamped(a: np.ndarray, limit: float, beta: float) -> np.ndarray:
    """The smooth clamp that `Asinh` defines."""
    bent = limit - np.logaddexp(0, beta * (limit - np.abs(a))) / beta
    return np.where(np.abs(a) > limit, np.sign(a) * bent, a)


class DeviceTable:
    """A head's classes, copied from its devices as they are asked for."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        self._snapshot, self._mesh = Snapshot(model), mesh
        self.classes, self._dim = model.head.num_classes, model.head.dim
        self._block = power_of_two(min(self.classes, _BLOCK_NUMBERS // self._dim))

    def take(self, ids: np.ndarray) -> HostPlanes:
        """Copies these classes to the host. The leading axes of the result have the shape of `ids`."""
        flat = ids.ravel()
        planes = HostPlanes(
            np.empty((len(flat), self._dim + 1), np.float32), *np.empty((2, len(flat)), np.float32)
        )
        for start in range(0, len(flat), self._block):
            part = flat[start : start + self._block]
            padded = np.resize(part, self._block).astype(np.int32)  # So that one program serves every call.
            with jax.set_mesh(self._mesh):
                found = _planes(self._snapshot.structure, self._snapshot.arrays, padded)
            for whole, one in zip(planes, found, strict=True):
                whole[start : start + len(part)] = np.asarray(one)[: len(part)]
        return HostPlanes(*(one.reshape(ids.shape + one.shape[1:]) for one in planes))

    def blocks(self) -> Iterator[HostPlanes]:
        """All the classes, in order."""
        for start in range(0, self.classes, self._block):
            yield self.take(np.arange(start, min(start + self._block, self.classes)))


@functools.partial(jax.jit, static_argnums=0)
def _planes(structure: Structure, arrays: list[Array], ids: Array) -> tuple[Array, Array, Array]:
    model = structure.model(arrays)
    planes = model.head.planes(model.head.classes_first(ids), jnp.asarray(model.c(), jnp.float32))
    factor = model.spec.loss.logit_scale
    vectors = jnp.column_stack([planes.space, planes.time])
    return jax.lax.with_sharding_constraint((vectors, factor * planes.scale, factor * planes.offset), P())


def points_of_features(snapshot: Snapshot, mesh: Mesh, features: EncoderInput) -> HostPoints:
    """Runs the encoder on a batch."""
    with jax.set_mesh(mesh):
        return HostPoints(*map(np.asarray, _of_features(snapshot.structure, snapshot.arrays, features)))


def points_of_activations(snapshot: Snapshot, mesh: Mesh, activations: np.ndarray) -> HostPoints:
    """The points for activations (rows, dim), which are the encoder's output."""
    with jax.set_mesh(mesh):
        return HostPoints(*map(np.asarray, _of_activations(snapshot.structure, snapshot.arrays, activations)))


@functools.partial(jax.jit, static_argnums=0)
def _of_features(structure: Structure, arrays: list[Array], features: EncoderInput) -> tuple[Array, Array]:
    model = structure.model(arrays)
    return _points(model, model.embedded(features))


@functools.partial(jax.jit, static_argnums=0)
def _of_activations(structure: Structure, arrays: list[Array], activations: Array) -> tuple[Array, Array]:
    return _points(structure.model(arrays), activations)


def _points(model: Model, activations: Array) -> tuple[Array, Array]:
    points = model.head.points(*model.head.checked_input(model.lifted(activations).x, model.c()))
    floor = model.head.link.floor(points, products.rounding("highest", points.space.dtype))
    return jax.lax.with_sharding_constraint((jnp.hstack([points.space, points.time]), floor), P())
