"""A pytree as a flat dictionary of named arrays, described and checked without the mesh's padding."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist.sharding.layout import Layout, Tree

Arrays = dict[str, Array]
"""A pytree's leaves by dotted paths, such as "model.head.kernel". Random keys are their raw bits."""

Shape = tuple[int, ...]


class RowAxis(NamedTuple):
    """The axis of an array that is padded to fit the mesh, and its length without the padding.

    A table's parameter has one in its metadata, as "rows". nnx copies that to the optimizer's moments for it.
    """

    dim: int
    length: int


RowAxes = Mapping[str, RowAxis]


def metadata_of(node: object) -> dict[str, Any]:
    """The metadata of an nnx variable, or of the box that Linen keeps one in. Anything else has none."""
    if isinstance(node, nnx.Variable):
        return node.get_metadata()
    return dict(node.metadata) if hasattr(node, "to_nnx_variable") else {}  # type: ignore[attr-defined]


def holders_of(tree: object) -> list[Any]:
    """For each of `jax.tree.leaves(tree)`, the variable or box with metadata that holds it, or itself."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: bool(metadata_of(node)))
    return [node for node in nodes for _ in jax.tree.leaves(node)]


def dotted(path: jax.tree_util.KeyPath) -> str:
    """A path as a name, such as "model.head.kernel". A variable has the same name as its value."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def names_of(tree: object) -> list[str]:
    """The dotted path of each of `jax.tree.leaves(tree)`."""
    return [dotted(path) for path, _ in jax.tree.leaves_with_path(tree)]


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def arrays_of(tree: object) -> Arrays:
    leaves = (jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree))
    return dict(zip(names_of(tree), leaves, strict=True))


def filled(like: Tree, arrays: Arrays) -> Tree:
    """Undoes `arrays_of`, for a tree with the structure of `like`."""
    leaves = (
        jax.random.wrap_key_data(arrays[name], dtype=leaf.dtype) if is_key(leaf) else arrays[name]
        for name, leaf in zip(names_of(like), jax.tree.leaves(like), strict=True)
    )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def row_axes_of(tree: object) -> dict[str, RowAxis]:
    """The padded axis of each array that has one, by name."""
    found = {}
    for name, leaf, holder in zip(names_of(tree), jax.tree.leaves(tree), holders_of(tree), strict=True):
        axis = metadata_of(holder).get("rows")
        # An optimizer may sum a moment over the rows, and it still has its parameter's metadata.
        if isinstance(axis, RowAxis) and axis.dim < len(leaf.shape) and leaf.shape[axis.dim] >= axis.length:
            found[name] = axis
    return found


def _without_padding(shape: Shape, axis: RowAxis | None) -> Shape:
    return shape if axis is None else (*shape[: axis.dim], axis.length, *shape[axis.dim + 1 :])


def shape_mismatch(
    saved: Mapping[str, Shape], saved_axes: RowAxes | None, wanted: Mapping[str, Shape], wanted_axes: RowAxes
) -> str | None:
    """Says why arrays of the `saved` shapes cannot be loaded as the `wanted` ones, or gives None if they can.

    Their padding may differ. If `saved_axes` is None, the saved padding is unknown, and any length that holds
    all the wanted rows is accepted.
    """
    for name, shape in wanted.items():
        axis, found = wanted_axes.get(name), saved.get(name)
        needed = _without_padding(shape, axis)
        if found is None:
            return f"holds nothing for {name}, and this model needs {needed}"
        if saved_axes is not None:
            found = _without_padding(found, saved_axes.get(name))
        elif axis and len(found) == len(needed) and found[axis.dim] >= axis.length:
            found = _without_padding(found, axis)
        if found != needed:
            return f"holds shape {found} for {name}, and this model needs {needed}"
    return None


def inspected(arrays: Arrays, row_axes: RowAxes) -> tuple[dict[str, bool], dict[str, int]]:
    """For each JAX array: whether it is all finite, and its checksum. All processes must call it.

    The checksum is the sum, modulo 2³², of the bits of the values as float32. It leaves out the padding, so
    it is the same on any mesh.
    """
    by_place: dict[object, Arrays] = collections.defaultdict(dict)  # One program runs on one set of devices.
    for name, array in arrays.items():
        if isinstance(array, Array):
            sharding = array.sharding
            by_place[sharding.mesh if isinstance(sharding, NamedSharding) else sharding][name] = array
    finite, checksums = {}, {}
    for place, group in by_place.items():
        with jax.set_mesh(place if isinstance(place, jax.sharding.Mesh) else None):
            found = jax.device_get(_inspect(group, tuple(row_axes.items())))
        for name, (checksum, non_finite) in found.items():
            finite[name], checksums[name] = not non_finite, int(checksum)
    return finite, checksums


@functools.partial(jax.jit, static_argnums=1)
def _inspect(arrays: Arrays, row_axes: tuple[tuple[str, RowAxis], ...]) -> dict[str, tuple[Array, Array]]:
    """Each array's checksum, and 1 if it has a value that is not finite. They are replicated."""
    layout = Layout(jax.sharding.get_abstract_mesh(), (), ())

    def checksum_and_non_finite(name: str, x: Array) -> tuple[Array, Array]:
        x = x.astype(jnp.float32)
        bits = lax.bitcast_convert_type(x, jnp.uint32)
        if axis := dict(row_axes).get(name):
            bits = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis.dim) < axis.length, bits, 0)
        # One reduction gives both results. With a plain sum, XLA's CPU compiler would store a temporary as
        # large as the array.
        zero, axes = jnp.uint32(0), tuple(range(x.ndim))
        operands = bits, (~jnp.isfinite(x)).astype(jnp.uint32)
        return lax.reduce(operands, (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), axes)

    def inspect(arrays: Arrays) -> dict[str, tuple[Array, Array]]:
        found = {name: checksum_and_non_finite(name, x) for name, x in arrays.items()}
        return found if layout.mesh.empty else lax.with_sharding_constraint(found, P())

    return layout.run(inspect, arrays, out_spec=())
