"""Modules whose parameters have a row for each class or feature, split over the mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from hypdist.errors import UsageError, require_positive
from hypdist.sharding.arrays import RowAxis
from hypdist.sharding.draws import Initializer, class_spec, draw_table
from hypdist.sharding.gathering import from_host, on_host
from hypdist.sharding.layout import Axes, Layout, axis_names, mesh_of, spec_of
from hypdist.sharding.mesh import MODEL
from hypdist.sharding.rows import NO_ROW, positions, put_rows, take_rows


class ShardedTable(nnx.Module):
    """The base class of heads and embeddings. Here "class" also means a row of an embedding.

    The class axis of each parameter is split over the mesh axes `class_axis`, and padded with zeros
    to fit them. Padding shows in no result; `get_weights` and `set_weights` leave it out.
    """

    class_dims: ClassVar[dict[str, int]]
    """The class-indexed parameters, each with the position of its class axis."""

    def __init__(self, num_classes: int, class_axis: Axes) -> None:
        # The limit leaves room below `NO_ROW`, the largest int32, for the ids of padding rows.
        if not 0 < num_classes < 2**31 - 2**20:
            raise UsageError(f"the class count must be positive and fit in int32, not {num_classes}")
        self.num_classes = int(num_classes)
        self.class_axis = class_axis if isinstance(class_axis, str | None) else axis_names(class_axis)
        self.touched: Array | None = nnx.data(None)
        """None, except inside `hypdist.touched_rows`, which shrinks the parameters to the rows that a step
        uses. There it is the ids of those rows, sorted and padded with `NO_ROW`."""

    def class_param(
        self,
        name: str,
        draw: Initializer,
        entry: tuple[int, ...],
        rngs: nnx.Rngs,
        dtype: DTypeLike,
        variable: Callable[..., Any] = nnx.Param,
    ) -> nnx.Param:
        """Creates the sharded parameter `name`, which holds an array of shape `entry` for each class.

        `class_dims[name]` says where the class axis goes. `variable` wraps the values.
        """
        dim = self.class_dims[name]
        shape = (*entry[:dim], self.num_classes, *entry[dim:])
        value = draw_table(rngs.params(), draw, shape, dim, self.class_axis, dtype)
        if dim:  # Optimizers that keep a statistic for each row assume axis 0, unless told otherwise.
            variable = functools.partial(variable, row_axis=dim)
        if jax.sharding.get_abstract_mesh().empty:  # nnx refuses an annotation where there is no mesh.
            return variable(value)
        spec = class_spec(self.class_axis, dim, len(shape))
        return variable(value, out_sharding=spec, rows=RowAxis(dim, self.num_classes))

    def table(self) -> dict[str, Array]:
        """The class-indexed parameters as they are stored: sharded and padded."""
        if self.touched is not None:
            raise UsageError(
                "inside touched_rows this table holds only some rows; "
                "pass sample= to cross_entropy, and rank or score all classes outside the block"
            )
        return self._stored()

    def _stored(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in self.class_dims}

    @property
    def padded_classes(self) -> int:
        """The number of rows that are stored, padding included."""
        name, dim = next(iter(self.class_dims.items()))
        return getattr(self, name).shape[dim]

    def layout(self, batch_axes: Axes = None) -> Layout:
        """The mesh axes that split this table and the batch. Raises if its rows do not fit the mesh."""
        layout = Layout.on(mesh_of(next(iter(self._stored().values()))), self.class_axis, batch_axes)
        if self.padded_classes % layout.class_shards:
            raise UsageError(
                f"this head's {self.padded_classes} rows do not split over {layout.class_shards} shards; "
                "build a head under this mesh and move the weights with get_weights and set_weights"
            )
        return layout

    def rows(self, ids: Array) -> dict[str, Array]:
        """Gathers the classes `ids`, a vector, from each class-indexed parameter.

        Each result is sharded like its parameter, and padded with zeros to a multiple of the number of class
        shards. The id −1 gives zeros. An id out of range, or one that `touched_rows` has left out, gives NaN.
        """
        return _rows(self, ids, self.layout())

    def classes_first(self, ids: Array) -> dict[str, Array]:
        """Like `rows`, but with the class axis first, and in float32 or wider.

        Pass a number of ids that is a multiple of the number of class shards, or the results get padding.
        """
        result = {}
        for name, rows in self.rows(ids).items():
            dtype = jnp.promote_types(rows.dtype, jnp.float32)
            result[name] = jnp.moveaxis(rows, self.class_dims[name], 0).astype(dtype)
        return result

    def put(self, ids: Array, rows: Mapping[str, Array]) -> None:
        """Overwrites the classes `ids` with `rows`, which have the class axis first, as in `classes_first`.

        It skips the id −1. Call it with every mesh axis in Auto mode, as `Layout.run` does.
        """
        at = ids if self.touched is None else positions(self.touched, ids)
        for name, values in rows.items():
            dim = self.class_dims[name]
            old = getattr(self, name)[...]
            new = put_rows(self.layout(), old, dim, at, jnp.moveaxis(values, 0, dim).astype(old.dtype))
            getattr(self, name).set_value(new)

    def lookup(self, name: str, ids: ArrayLike) -> Array:
        """Reads some rows of one parameter, without gathering the whole of it. Gradients flow back to them.

        Args:
            name: A parameter with a vector for each class, such as "kernel" or "prototypes".
            ids: Class ids, (...). The id −1 gives zeros, and any other id out of range NaN.

        Returns:
            The rows, (..., width), sharded like the ids.

        Example:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from hypdist.heads import LinearHead
            >>> head = LinearHead(4, 10, rngs=nnx.Rngs(0))
            >>> head.lookup("kernel", jnp.array([[7, 2, -1]])).shape
            (1, 3, 4)
        """
        readable = [one for one in self.class_dims if getattr(self, one).ndim == 2]
        if name not in readable:
            raise UsageError(
                f"lookup reads a parameter with a vector for each class, {readable}, not {name!r}"
            )
        return _lookup(self, name, jnp.asarray(ids), self.layout())

    def _shape(self, name: str) -> tuple[int, ...]:
        """The shape of a parameter without its padding."""
        shape = getattr(self, name).shape
        dim = self.class_dims[name]
        return (*shape[:dim], self.num_classes, *shape[dim + 1 :])

    def _unpadded_index(self, name: str) -> tuple[slice, ...]:
        """The index that selects all of a parameter but its padding."""
        return tuple(slice(length) for length in self._shape(name))

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies the parameters that have a row for each class to the host, without their padding.

        The result does not depend on the mesh. If the parameters span processes, all of them must call this.
        The arrays also fit the matching head, if any, in hyperbolix, a JAX library of hyperbolic layers.

        Returns:
            A NumPy array for each parameter, by name. The names and shapes are those of hyperbolix.

        Example:
            >>> from flax import nnx
            >>> from hypdist.heads import LinearHead
            >>> weights = LinearHead(4, 10, rngs=nnx.Rngs(0)).get_weights()
            >>> weights["kernel"].shape, weights["bias"].shape
            ((10, 4), (10,))
        """
        return {
            name: np.array(on_host(value)[self._unpadded_index(name)]) for name, value in self.table().items()
        }

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces the parameters that have a row for each class, keeping their type and sharding.

        Args:
            weights: An unpadded array for each parameter, by name, as `get_weights` gives them. They may come
                from a module on any mesh, or from hyperbolix.

        Raises:
            ValueError: If a name is missing or unknown, or a shape is wrong.

        Example:
            >>> import numpy as np
            >>> from flax import nnx
            >>> from hypdist.heads import LinearHead
            >>> head = LinearHead(2, 3, rngs=nnx.Rngs(0))
            >>> head.set_weights({"kernel": np.zeros((3, 2)), "bias": np.arange(3)})
            >>> head(np.ones(2)).tolist()
            [0.0, 1.0, 2.0]
        """
        shapes = {name: np.shape(value) for name, value in weights.items()}
        expected = {name: self._shape(name) for name in self.class_dims}
        if shapes != expected:
            raise UsageError(f"{type(self).__name__} needs weights of shapes {expected}, not {shapes}")
        for name, old in self.table().items():
            padded = np.zeros(old.shape, old.dtype)
            padded[self._unpadded_index(name)] = weights[name]
            if old.is_fully_addressable:
                new = jax.device_put(padded, old.sharding if old.committed else None)
            else:  # `device_put` would gather every process's copy on each device, to compare them.
                new = from_host(padded, old.sharding)
            getattr(self, name).set_value(new)


def _take(module: ShardedTable, layout: Layout, dim: int, table: Array, ids: Array) -> Array:
    """Gathers rows from one of the module's arrays. −1 and `NO_ROW` give zeros, and absent rows NaN."""
    stored_at = ids if module.touched is None else positions(module.touched, ids)
    rows = take_rows(layout, table, dim, stored_at)
    is_real = (ids != -1) & (ids != NO_ROW)
    missing = is_real & ((stored_at < 0) | (ids >= module.num_classes))
    missing = jnp.pad(missing, (0, rows.shape[dim] - len(ids)))  # `take_rows` pads its result.
    other_axes = [axis for axis in range(rows.ndim) if axis != dim]
    return jnp.where(jnp.expand_dims(missing, other_axes), jnp.nan, rows)


@functools.partial(jax.jit, static_argnames="layout")
def _rows(module: ShardedTable, ids: Array, layout: Layout) -> dict[str, Array]:
    def rows(name: str, table: Array) -> Array:
        dim = module.class_dims[name]
        return layout.run(
            lambda module, table, ids: _take(module, layout, dim, table, ids),
            module,
            table,
            ids,
            out_spec=tuple(layout.class_spec(dim)),
        )

    return {name: rows(name, table) for name, table in module._stored().items()}


@functools.partial(jax.jit, static_argnames=("name", "layout"))
def _lookup(module: ShardedTable, name: str, ids: Array, layout: Layout) -> Array:
    def rows(module: ShardedTable, ids: Array) -> Array:
        dim = module.class_dims[name]
        padded = jnp.moveaxis(_take(module, layout, dim, getattr(module, name)[...], ids.reshape(-1)), dim, 0)
        return padded[: ids.size].reshape(*ids.shape, padded.shape[-1])

    return layout.run(rows, module, ids, out_spec=(*spec_of(ids), None))


class Embedding(ShardedTable):
    """An embedding table whose rows are split over the mesh, as a head's classes are.

    It works with `touched_rows`, and the losses and `top_k` take it in place of a head, for tied embeddings.

    Args:
        num_embeddings: The number of rows, over all devices.
        dim: The width of a row.
        rngs: The random streams that initialise the rows.
        scale: The standard deviation of the initial values, which are normal.
        row_axis: The mesh axis, or axes, that split the rows. None replicates them.

    Attributes:
        embedding: The float32 table, (num_embeddings, dim), with its rows padded to fit the mesh.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> words = hypdist.Embedding(1000, 8, rngs=nnx.Rngs(0))
        >>> words(jnp.array([[5, 999, -1]])).shape
        (1, 3, 8)
    """

    class_dims: ClassVar[dict[str, int]] = {"embedding": 0}

    def __init__(
        self, num_embeddings: int, dim: int, *, rngs: nnx.Rngs, scale: float = 0.1, row_axis: Axes = MODEL
    ) -> None:
        require_positive(num_embeddings=num_embeddings, dim=dim)
        super().__init__(num_embeddings, row_axis)
        self.embedding = self.class_param(
            "embedding", Initializer("normal", scale), (dim,), rngs, jnp.float32
        )

    def __call__(self, ids: ArrayLike) -> Array:
        """Looks up rows.

        Args:
            ids: Row ids, (...). The id −1 is padding and gives zeros; any other id out of range gives NaN.

        Returns:
            The rows, (..., dim), sharded like the ids.

        Example:
            >>> import hypdist
            >>> from flax import nnx
            >>> hypdist.Embedding(10, 2, rngs=nnx.Rngs(0))([-1, 10]).tolist()
            [[0.0, 0.0], [nan, nan]]
        """
        return self.lookup("embedding", ids)


def tables_in(model: nnx.Module) -> dict[tuple[str | int, ...], ShardedTable]:
    """Each of a model's tables, by its path."""
    return {path: node for path, node in nnx.iter_modules(model) if isinstance(node, ShardedTable)}  # type: ignore[misc]


def unpadded(model: nnx.Module, arrays: Mapping[str, Array], keep: bool = True) -> dict[str, np.ndarray]:
    """Copies `arrays`, keyed by dotted paths in `model`, to the host and drops the tables' padding.

    `keep` is as in `on_host`: a process that passes False only helps the others to gather.
    """
    whole = {name: on_host(array, keep) for name, array in arrays.items()}
    for path, table in tables_in(model).items():
        for parameter in table.class_dims:
            name = ".".join(map(str, (*path, parameter)))
            whole[name] = whole[name][table._unpadded_index(parameter)]
    return whole
