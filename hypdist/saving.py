"""Checkpoints for a user's own training loop: any pytree, saved on one mesh and restored on another."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import json
import os
from collections.abc import Awaitable, Mapping
from typing import Any, Generic

import jax
import numpy as np
from etils import epath
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.runs import storage
from hypdist.runs.places import is_local, is_vacant, place, require_usable_by_orbax
from hypdist.runs.storage import Shaped
from hypdist.sharding.arrays import (
    Arrays,
    arrays_of,
    dotted,
    filled,
    holders_of,
    inspected,
    is_key,
    metadata_of,
    names_of,
    row_axes_of,
)
from hypdist.sharding.layout import Tree
from hypdist.sharding.peers import is_leader, on_leader

_NOTES = "hypdist.json"
"""The file in which a `Checkpointable` keeps each array's checksum and each table's unpadded length."""

_NUMBERS = (bool, int, float, np.generic)


def save(path: str | os.PathLike[str], tree: object) -> None:
    """Saves a pytree of nnx modules, optimizers, arrays and numbers, for `restore` to open on any mesh.

    Each process writes its own shards, so all must call this, and nothing is gathered. It returns once the
    checkpoint is whole. Only the arrays and numbers are saved, and no code.

    Args:
        path: A folder that is new or empty, on a disk that all processes share or at gs://.
        tree: What to save, such as `{"model": model, "optimizer": optimizer, "step": 100}`.

    Raises:
        ValueError: If the folder holds something already, a leaf cannot be saved, or writing fails.

    Example:
        >>> import hypdist
        >>> import tempfile
        >>> from flax import nnx
        >>> folder = tempfile.mkdtemp()
        >>> hypdist.save(folder, {"words": hypdist.Embedding(10, 4, rngs=nnx.Rngs(0)), "step": 7})
        >>> hypdist.restore(folder, {"step": 0})
        {'step': 7}
    """
    folder = _folder(path)
    require_usable_by_orbax(folder, "path")
    arrays, notes = _Flat(tree).to_write()
    if not on_leader(lambda: is_vacant(folder)):
        raise UsageError(f"{folder} exists already; save each step to a folder of its own")
    try:
        storage.write(folder, arrays, notes, overwrite=on_leader(folder.exists)).result()
    except Exception as error:
        raise UsageError(f"cannot save {folder}: {storage.cause_of(error)}") from error


def restore(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Loads what `save` wrote, on the mesh of `like`, whatever mesh it was saved on.

    Each process reads its own shards, so all must call this. Tables and their optimizer state are padded
    to fit the new mesh. Every JAX array is checked against its checksum; NumPy arrays and numbers are not.

    Args:
        path: The folder that `save` wrote.
        like: A pytree like the saved one, built under the new mesh. It is not changed. If you build it
            with `nnx.eval_shape`, it takes no memory, but `restore` must then run under `jax.set_mesh` too.
            It may leave out entries of a saved dictionary, such as the optimizer.

    Returns:
        A copy of `like` with the saved values.

    Raises:
        ValueError: If there is no checkpoint, it is damaged, or it has another class count, dim or dtype.

    Example:
        >>> import hypdist
        >>> import jax
        >>> import tempfile
        >>> from flax import nnx
        >>> devices, folder = hypdist.testing.simulate_devices(8), tempfile.mkdtemp()
        >>> def build():
        ...     return hypdist.Embedding(10, 4, rngs=nnx.Rngs(0))
        >>> with jax.set_mesh(hypdist.make_mesh(1, 8)):
        ...     hypdist.save(folder, build())
        >>> with jax.set_mesh(hypdist.make_mesh(2, 3)):
        ...     words = hypdist.restore(folder, nnx.eval_shape(build))
        >>> words.embedding.shape, words.get_weights()["embedding"].shape
        ((12, 4), (10, 4))
    """
    folder, flat = _folder(path), _Flat(like)
    if not on_leader(folder.is_dir):
        raise UsageError(f"there is no checkpoint at {folder}")
    return flat.with_values(flat.reader().read(folder))


class Checkpointable(Generic[Tree]):
    """Wraps a pytree so that your own Orbax checkpointer saves and loads it as `save` and `restore` do.

    It is a `StatefulCheckpointable` of Orbax's `v1` API.

    Args:
        tree: The pytree to save. To load, pass what `restore` takes as `like`, and make this wrapper under
            the new mesh.

    Attributes:
        tree: That pytree. Loading replaces it with a copy that has the saved values.

    Example:
        >>> import hypdist
        >>> import tempfile
        >>> from orbax.checkpoint import v1 as ocp
        >>> with ocp.training.Checkpointer(tempfile.mkdtemp()) as checkpointer:
        ...     _ = checkpointer.save_checkpointables(1, {"state": hypdist.Checkpointable({"best": 0.5})})
        ...     like = hypdist.Checkpointable({"best": 0.0})
        ...     loaded = checkpointer.load_checkpointables(1, {"state": like})
        >>> loaded["state"].tree
        {'best': 0.5}
    """

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._flat = _Flat(tree)
        self._reader = self._flat.reader()  # Now, as Orbax may load in a thread that has no mesh set.

    async def save(self, directory: ocp.path.PathAwaitingCreation) -> Awaitable[None]:
        """Orbax calls this, and then runs what it returns in the background."""
        arrays, notes = _Flat(self.tree).to_write()
        handler = ocp.handlers.PyTreeHandler(context=storage.write_options(arrays))
        writing = await handler.save(directory, arrays)

        async def finish() -> None:
            folder = await directory.await_creation()
            if is_leader():
                (folder / _NOTES).write_text(json.dumps(notes))
            await writing

        return finish()

    async def load(self, directory: epath.Path) -> Awaitable[None]:
        """Orbax calls this. It loads everything before returning, as Orbax rewords background errors."""
        if not (directory / _NOTES).exists():
            raise UsageError(f"{directory} was not saved from a hypdist.Checkpointable")
        notes = json.loads((directory / _NOTES).read_text())
        handler = ocp.handlers.PyTreeHandler(context=self._reader.options())
        if mismatch := self._reader.mismatch(await handler.metadata(directory), notes):
            raise storage.MismatchError(f"{directory} {mismatch}")
        loading = await handler.load(directory, self._reader.shapes)
        arrays = await loading
        self._reader.verify(directory, arrays, notes)
        self.tree = self._flat.with_values(arrays)
        return asyncio.sleep(0)


def _folder(path: str | os.PathLike[str]) -> epath.Path:
    folder = place(os.fspath(path))
    return folder.resolve() if is_local(folder) else folder  # Orbax takes only absolute paths.


def _is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class _Flat:
    """Takes a pytree apart into named arrays, and puts it together again with other values."""

    def __init__(self, tree: object) -> None:
        self._structure: Any  # A `PyTreeDef`, which mypy cannot see into.
        nodes, self._structure = jax.tree.flatten_with_path(tree, is_leaf=_is_nnx)
        self._nodes = [node for _, node in nodes]
        self._module_names = [dotted(path) for path, node in nodes if isinstance(node, nnx.Pytree)]
        # The modules are split together, so that a variable that two share is saved once, and stays shared.
        self._graph, states = nnx.split({i: node for i, node in enumerate(self._nodes) if _is_nnx(node)})
        # A function, such as an Equinox module's activation, is code, and is not saved.
        values = [
            states.get(i) if _is_nnx(node) or callable(node) else node for i, node in enumerate(self._nodes)
        ]
        self._values = self._structure.unflatten(values)
        """The tree with each module replaced by its state."""
        self._leaves = dict(zip(names_of(self._values), jax.tree.leaves(self._values), strict=True))
        self._check()

    def _check(self) -> None:
        if not self._leaves:
            raise UsageError("this tree has no arrays or numbers")
        ((name, count),) = collections.Counter(names_of(self._values)).most_common(1)
        if count > 1:
            raise UsageError(f"{count} leaves of this tree have the dotted path {name}; rename one")
        if not name:
            raise UsageError("a checkpoint names its arrays; put this one in a dictionary")
        for name, leaf in self._leaves.items():
            if isinstance(leaf, jax.core.Tracer):
                raise UsageError(f"{name} is traced; save and restore outside jit")
            if not isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, np.ndarray, *_NUMBERS)):
                raise UsageError(f"{name} is a {type(leaf).__name__}; only arrays and numbers are saved")

    def to_write(self) -> tuple[Arrays, Json]:
        """The arrays, and their `storage.notes`."""
        for name, leaf in self._leaves.items():
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise UsageError(f"{name} has only a shape, and no values to save")
        arrays: dict[str, Any] = arrays_of(self._values)
        for name, array in arrays.items():
            # With several processes, Orbax can save a process's own array, such as a random key, only as a
            # NumPy array.
            is_own = jax.process_count() > 1 and getattr(array, "is_fully_addressable", False)
            if is_own or isinstance(array, _NUMBERS):
                arrays[name] = np.asarray(array)
        row_axes = row_axes_of(self._values)
        return arrays, storage.notes(row_axes, inspected(arrays, row_axes)[1])

    def reader(self) -> _StrictReader:
        """A reader of arrays like these, for the mesh that is set."""
        shapes: dict[str, Shaped] = {}
        for (name, leaf), holder in zip(self._leaves.items(), holders_of(self._values), strict=True):
            if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
                stored = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
                sharding = _sharding(name, leaf, holder)
                shapes[name] = jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)
            else:
                shapes[name] = np.asarray(leaf)
        numbers = {name for name, leaf in self._leaves.items() if isinstance(leaf, _NUMBERS)}
        return _StrictReader(shapes, row_axes_of(self._values), self._module_names, numbers)

    def with_values(self, arrays: Arrays) -> Any:
        numbers: dict[str, Any] = {
            name: type(leaf)(arrays[name])
            for name, leaf in self._leaves.items()
            if isinstance(leaf, _NUMBERS)
        }
        values = self._structure.flatten_up_to(filled(self._values, arrays | numbers))
        states = {i: value for i, value in enumerate(values) if _is_nnx(self._nodes[i]) and value is not None}
        modules = nnx.merge(self._graph, nnx.State(states))
        return self._structure.unflatten(
            modules[i] if _is_nnx(node) else node if callable(node) else values[i]
            for i, node in enumerate(self._nodes)
        )


def _sharding(name: str, leaf: jax.Array | jax.ShapeDtypeStruct, holder: object) -> Sharding:
    """The sharding to restore an array with: `leaf`'s own, if that fixes its devices.

    Otherwise the array goes on the current mesh. It is split as `leaf` says, or else as the `out_sharding` of
    `holder` does, which is the variable that wraps it.
    """
    sharding, mesh = leaf.sharding, jax.sharding.get_mesh()
    if isinstance(sharding, NamedSharding):
        if isinstance(sharding.mesh, Mesh):
            return sharding
    elif sharding is not None and (mesh.empty or getattr(leaf, "committed", True)):
        return sharding

    if isinstance(sharding, NamedSharding) and any(sharding.spec):  # An abstract mesh with Explicit axes.
        spec = sharding.spec
    elif isinstance(holder, nnx.Variable) and holder.get_metadata().get("out_sharding"):
        spec = nnx.get_partition_spec(holder).get_value()
    else:
        spec = P(*metadata_of(holder).get("out_sharding") or ())
    if not mesh.empty:
        return NamedSharding(mesh, spec)
    if any(spec):
        raise UsageError(f"{name} is sharded as {spec}, and no mesh is set; restore it under jax.set_mesh")
    return jax.device_put(0).sharding  # The default device.


@dataclasses.dataclass(frozen=True)
class _StrictReader(storage.Reader):
    """Also refuses another dtype, and a module that lacks some of what was saved for it."""

    modules: list[str]
    """The dotted path of each module."""
    numbers: set[str]
    """The leaves that are plain numbers. A counter may be saved as an array, so only its kind must match."""

    def mismatch(self, saved: Mapping[str, Shaped], notes: Json) -> str | None:
        if found := super().mismatch(saved, notes):
            return found
        for name, wanted in self.shapes.items():
            if not np.can_cast(
                saved[name].dtype, wanted.dtype, "same_kind" if name in self.numbers else "no"
            ):
                return f"holds {saved[name].dtype} for {name}, and this model needs {wanted.dtype}"
        prefixes = tuple(f"{module}." if module else "" for module in self.modules)
        for name in saved:
            if name not in self.shapes and name.startswith(prefixes):
                return f"holds {name}, which this model lacks"
        return None
