"""What the optimizer records about each parameter at `init`. In `update`, nnx gives it only bare arrays."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from hypdist.errors import UsageError
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.hyperbolix import from_hyperbolix
from hypdist.manifolds.parameters import LearnedTag, curvature_tag
from hypdist.sharding.arrays import metadata_of
from hypdist.sharding.layout import Axes

Mask = Any
"""As in optax: a pytree of booleans like the parameters, or a function of them that gives one."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Leaf:
    """The static facts about one parameter array that decide how it is updated."""

    spec: tuple[Axes, ...]
    """Its partition spec at `init`. Under `jit`, an array does not show how `AxisType.Auto` axes split it."""
    is_curvature: bool = False
    """Whether it is the parameter ln c of a `LearnableCurvature`."""
    row_axis: int = 0
    """The array axis that numbers its rows: a head's class axis, or else the first."""
    manifold: Hyperbolic | None = None
    """The manifold that its points lie on. None for a plain (Euclidean) parameter."""
    c: float = 1.0
    """The manifold's c, if that is fixed."""
    curvature_leaf: int | None = None
    """If the manifold's c is learned: the position of ln c among the leaves."""
    learning_rate_factor: float = 1.0
    """A factor on the learning rate, from the parameter's metadata."""
    decays: bool = True
    """Whether weight decay applies to it."""

    def pooled_axes(self, ndim: int, by_row: bool) -> tuple[int, ...]:
        """The axes whose entries share one second moment.

        A point's coordinates always share one. In a plain parameter each entry has its own, or with `by_row`
        each row.
        """
        if self.manifold:
            return (ndim - 1,)
        return tuple(axis for axis in range(ndim) if by_row and axis != self.row_axis)


def describe(params: optax.Params, mask: Mask = None) -> tuple[Leaf, ...]:
    """Makes a `Leaf` for each of `jax.tree.leaves(params)`."""
    nodes = jax.tree.leaves_with_path(params, is_leaf=lambda node: bool(metadata_of(node)))
    entries = [
        _Entry(path, value, _spec(node, value), metadata_of(node))
        for path, node in nodes
        for value in jax.tree.leaves(node)
    ]
    if mask is not None:
        for index, decays in enumerate(_mask_flags(mask, params)):
            entry = entries[index]
            entries[index] = entry._replace(metadata=entry.metadata | {"decays": bool(decays)})
    return tuple(_leaf(entry, entries) for entry in entries)


class _Entry(NamedTuple):
    """One array among the parameters, with the metadata of the variable that holds it."""

    path: jax.tree_util.KeyPath
    value: Array
    spec: tuple[Axes, ...]
    metadata: dict[str, Any]

    @property
    def name(self) -> str:
        return jax.tree_util.keystr(self.path, simple=True, separator=".")


def _leaf(entry: _Entry, entries: list[_Entry]) -> Leaf:
    """Makes the `Leaf` of one entry. `entries` is searched for its curvature, if that is learned."""
    # A `LearnableCurvature` and the points that use it hold one `LearnedTag` in their metadata: the curvature
    # under "learned_tag", and the points under "curvature", where other points have a number or a callable.
    metadata = entry.metadata
    leaf = Leaf(
        entry.spec,
        learning_rate_factor=metadata.get("learning_rate_factor", 1.0),
        decays=metadata.get("decays", True),
    )
    manifold = from_hyperbolix(metadata.get("manifold"))
    if not isinstance(manifold, Hyperbolic):
        is_curvature = isinstance(metadata.get("learned_tag"), LearnedTag)
        return dataclasses.replace(leaf, is_curvature=is_curvature, row_axis=metadata.get("row_axis", 0))

    manifold = dataclasses.replace(manifold, dtype=jnp.promote_types(manifold.dtype, entry.value.dtype))
    curvature = curvature_tag(metadata["curvature"])
    if isinstance(curvature, LearnedTag):
        position = _curvature_position(curvature, entry, entries)
        return dataclasses.replace(leaf, manifold=manifold, curvature_leaf=position)
    if callable(curvature):
        raise UsageError(
            f"cannot follow the curvature callable of {entry.name}, which would go stale under jit; pass a "
            "number, a hypdist.LearnableCurvature, or a lambda that returns the value of one unchanged"
        )
    return dataclasses.replace(leaf, manifold=manifold, c=curvature)


def _curvature_position(tag: LearnedTag, points: _Entry, entries: list[_Entry]) -> int:
    """The position among `entries` of the learned curvature that these points follow."""
    owners = [index for index, entry in enumerate(entries) if entry.metadata.get("learned_tag") is tag]
    if not owners:
        raise UsageError(
            f"the LearnableCurvature of {points.name} is not among this optimizer's parameters; train both "
            "with the same Riemannian optimizer, or pass a number as the curvature"
        )
    # Clones of one model share a tag, so several curvatures may match. The points belong to the one in their
    # own clone, whose path has the most in common with theirs.
    return max(owners, key=lambda index: _common_prefix_length(points.path, entries[index].path))


def _mask_flags(mask: Mask, params: optax.Params) -> list[bool]:
    """Expands a weight decay mask to one flag for each leaf of `params`."""
    # An Equinox module of booleans is callable too, but unlike a function it is not a leaf.
    is_function = callable(mask) and jax.tree.leaves(mask) == [mask]
    tree = mask(params) if is_function else mask
    try:
        return jax.tree.leaves(jax.tree.broadcast(tree, params))
    except ValueError as error:
        raise UsageError(
            f"mask must be shaped like the parameters, or like a prefix of them: {error}"
        ) from None


def _spec(node: object, value: Array) -> tuple[Axes, ...]:
    """A parameter's sharding: from its annotation, or else from the array. Empty if neither has one."""
    if isinstance(node, nnx.Variable) and node.get_metadata().get("out_sharding"):
        return tuple(nnx.get_partition_spec(node).get_value())
    sharding = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    return tuple(sharding.spec) if isinstance(sharding, NamedSharding) and any(sharding.spec) else ()


def _common_prefix_length(left: jax.tree_util.KeyPath, right: jax.tree_util.KeyPath) -> int:
    for index, (left_key, right_key) in enumerate(zip(left, right, strict=False)):
        if left_key != right_key:
            return index
    return len(left)
