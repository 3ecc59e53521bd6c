"""Which mesh axes split the classes and the batch, on any user's mesh or on none."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.errors import UsageError

Axes = str | tuple[str, ...] | None
Tree = TypeVar("Tree")
"""A pytree whose structure a function keeps."""
Result = TypeVar("Result")


def axis_names(axes: Axes) -> tuple[str, ...]:
    """Converts None, one name or several names to a tuple of names."""
    if axes is None:
        return ()
    return (axes,) if isinstance(axes, str) else tuple(axes)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_rows(array: Array, multiple: int, fill: float = 0) -> Array:
    """Pads the first axis of `array` with `fill`, to a multiple of `multiple`."""
    extra = -array.shape[0] % multiple
    if not extra:
        return array
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)


def mesh_of(array: ArrayLike) -> AbstractMesh:
    """The mesh that is set; failing that, the one that `array` lives on, which may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def spec_of(array: ArrayLike) -> tuple[Axes, ...]:
    """The partition spec in the type of `array`, an entry for each axis. Only Explicit mesh axes appear."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (jnp.ndim(array) - len(spec))


def checked_axes(mesh: AbstractMesh, axes: Axes, argument: str) -> tuple[str, ...]:
    """Returns the names in `axes`, or () if there is no mesh.

    Each must be a free axis of the mesh: one that no enclosing `shard_map` has made manual. Otherwise it
    raises an error that names `argument`, the caller's parameter that `axes` came from.
    """
    names = () if mesh.empty else axis_names(axes)
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not set(names) <= set(free):
        raise UsageError(
            f"{argument}={axes!r} is not among the mesh's free axes {free}; pass one of those, or None"
        )
    return names


def varying_axes(tree: object) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Marks every leaf as differing between devices along `axes`. The backward pass sums over those axes."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh and the roles of its axes. Axes of size 1 are left out, so they cost no collective."""

    mesh: AbstractMesh
    class_axes: tuple[str, ...]
    """The mesh axes that split the classes."""
    batch_axes: tuple[str, ...]
    """The mesh axes that split the batch."""

    @classmethod
    def on(cls, mesh: AbstractMesh, class_axis: Axes, batch_axes: Axes = None) -> Layout:
        """Makes the layout for `mesh`. `batch_axes` defaults to every free axis that is not a class axis."""
        classes = checked_axes(mesh, class_axis, "class_axis")
        if batch_axes is None:
            batch_axes = tuple(name for name in mesh.axis_names if name not in (*classes, *mesh.manual_axes))
        batch = checked_axes(mesh, batch_axes, "batch_axes")
        # A class axis is never a batch axis, since every class must meet every row of the batch. A batch
        # that arrives split along one is gathered along it.
        return cls(
            mesh,
            tuple(name for name in classes if mesh.shape[name] > 1),
            tuple(name for name in batch if mesh.shape[name] > 1 and name not in classes),
        )

    @property
    def class_shards(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.class_axes)

    @property
    def batch_shards(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.batch_axes)

    @property
    def batch_spec(self) -> P:
        return P(self.batch_axes or None)

    def class_spec(self, class_dim: int) -> P:
        """The partition spec of an array whose axis `class_dim` has an entry for each class."""
        return P(*[None] * class_dim, self.class_axes or None)

    def first_class(self, local_classes: int) -> Array:
        """Inside `shard_map`: the id of this device's first class."""
        return local_classes * (lax.axis_index(self.class_axes) if self.class_axes else jnp.int32(0))

    def shard_map(
        self, function: Callable[..., Result], in_specs: object, out_specs: object, *, check_vma: bool = True
    ) -> Callable[..., Result]:
        """Wraps `function` in `jax.shard_map` over the whole mesh. On one device it is returned as it is."""
        free = frozenset(self.mesh.axis_names) - frozenset(self.mesh.manual_axes)
        if all(self.mesh.shape[name] == 1 for name in free):
            return function
        return jax.shard_map(
            function, in_specs=in_specs, out_specs=out_specs, axis_names=free, check_vma=check_vma
        )

    def run(self, function: Callable[..., Result], *args: object, out_spec: tuple[Axes, ...]) -> Result:
        """Calls `function` with every axis in Auto mode, where it may pad, reshape and slice any array.

        If the mesh has Explicit axes, each result is then sharded as `out_spec`. Otherwise that is ignored.
        """
        return self.run_as(P(*out_spec), function, *args)

    def run_as(self, out_specs: object, function: Callable[..., Result], *args: object) -> Result:
        """Like `run`, but each result may have its own sharding: `out_specs` is a pytree of specs."""
        if self.mesh.empty:
            return function(*args)
        with jax.sharding.use_abstract_mesh(self.mesh):
            if self.mesh.explicit_axes:
                function = jax.sharding.auto_axes(
                    function, axes=self.mesh.explicit_axes, out_sharding=out_specs
                )
            return function(*args)
