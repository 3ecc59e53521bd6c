"""What the optimizer notes about each parameter at `init`. In `update`, nnx gives it only bare arrays."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from hypdist.errors import UsageError
from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.hyperbolix import as_ours
from hypdist.manifolds.parameters import LearnedTag, curvature_tag
from hypdist.sharding.layout import Axes

Mask = Any
"""As in optax: a pytree of booleans like the parameters, or a function of them that gives one."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Leaf:
    spec: tuple[Axes, ...]
    """Its layout on Auto axes, which a traced array does not show."""
    is_curvature: bool = False
    row_axis: int = 0
    manifold: Hyperbolic | None = None
    c: float = 1.0
    curvature_leaf: int | None = None
    """Where c is learned: the position of its logarithm among the leaves."""
    rate_factor: float = 1.0
    decays: bool = True

    def pooled_axes(self, ndim: int, by_row: bool) -> tuple[int, ...]:
        """The axes whose entries share one second moment: a point's, or with `by_row` a row's."""
        if self.manifold:
            return (ndim - 1,)
        return tuple(axis for axis in range(ndim) if by_row and axis != self.row_axis)


def describe(params: optax.Params, mask: Mask = None) -> tuple[Leaf, ...]:
    """A `Leaf` for each of `jax.tree.leaves(params)`."""
    nodes = jax.tree.leaves_with_path(params, is_leaf=lambda node: bool(_notes(node)))
    entries = [(path, node, value) for path, node in nodes for value in jax.tree.leaves(node)]
    notes = [_notes(node) for _, node, _ in entries]
    for index, decays in enumerate(() if mask is None else _flags(mask, params)):
        notes[index] = notes[index] | {"decays": bool(decays)}
    tags = [note.get("learned_tag") for note in notes]

    def leaf(index: int) -> Leaf:
        path, node, value = entries[index]
        spec = _spec(node, value)
        own = {name: notes[index][name] for name in ("rate_factor", "decays") if name in notes[index]}
        if not isinstance(manifold := as_ours(notes[index].get("manifold")), Hyperbolic):
            return Leaf(
                spec,
                is_curvature=isinstance(tags[index], LearnedTag),
                row_axis=notes[index].get("row_axis", 0),
                **own,
            )
        manifold = dataclasses.replace(manifold, dtype=jnp.promote_types(manifold.dtype, value.dtype))
        tag, name = (
            curvature_tag(notes[index]["curvature"]),
            jax.tree_util.keystr(path, simple=True, separator="."),
        )
        if callable(tag) and not isinstance(tag, LearnedTag):
            raise UsageError(
                f"cannot follow the curvature callable of {name}, which would go stale under jit; pass a "
                "number, a hypdist.LearnableCurvature, or a lambda that returns the value of one unchanged"
            )
        if isinstance(tag, float):
            return Leaf(spec, manifold=manifold, c=tag, **own)
        owners = [other for other, found in enumerate(tags) if found is tag]
        if not owners:
            raise UsageError(
                f"the LearnableCurvature of {name} is not among this optimizer's parameters; train both "
                "with the same Riemannian optimizer, or pass a number as the curvature"
            )
        # Clones of one model share their tag, and each goes with the curvature nearest to it in the tree.
        nearest = max(owners, key=lambda other: _shared_length(path, entries[other][0]))
        return Leaf(spec, manifold=manifold, curvature_leaf=nearest, **own)

    return tuple(map(leaf, range(len(entries))))


def _notes(node: object) -> dict[str, Any]:
    """The metadata of an nnx variable, or of the box that Linen keeps one in."""
    if isinstance(node, nnx.Variable):
        return node.get_metadata()
    return dict(node.metadata) if hasattr(node, "to_nnx_variable") else {}  # type: ignore[attr-defined]


def _flags(mask: Mask, params: optax.Params) -> list[bool]:
    # An Equinox module of booleans can be called too.
    tree = mask(params) if callable(mask) and jax.tree.leaves(mask) == [mask] else mask
    try:
        return jax.tree.leaves(jax.tree.broadcast(tree, params))
    except ValueError as error:
        raise UsageError(
            f"mask must be shaped like the parameters, or like a prefix of them: {error}"
        ) from None


def _spec(node: object, value: Array) -> tuple[Axes, ...]:
    if isinstance(node, nnx.Variable) and node.get_metadata().get("out_sharding"):
        return tuple(nnx.get_partition_spec(node).get_value())
    sharding = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    return tuple(sharding.spec) if isinstance(sharding, NamedSharding) and any(sharding.spec) else ()


def _shared_length(left: jax.tree_util.KeyPath, right: jax.tree_util.KeyPath) -> int:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), len(left))
