"""A model's arrays, with or without its optimizer's: their names, shapes and shardings before any exists."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist import optim
from hypdist.sharding.layout import Layout, pad_rows
from hypdist.sharding.table import tables_in
from hypdist.training.model import Model
from hypdist.training.record import Record

Arrays = dict[str, Any]
"""By dotted path, under `model` and `optimizer`. Random keys are their raw bits."""


class RowAxis(NamedTuple):
    """The axis of an array that is padded to fit the mesh, and its length without the padding."""

    dim: int
    length: int


class Blueprint:
    """Make it, and use it, under its mesh."""

    def __init__(self, record: Record, mesh: Mesh, encoder: nnx.Module | None, *, training: bool) -> None:
        self.record, self.mesh, self._training = record, mesh, training
        self._encoder = (
            None if encoder is None else jax.device_put(nnx.split(encoder), NamedSharding(mesh, P()))
        )
        self.graph, shapes = jax.eval_shape(lambda encoder: nnx.split(self._build(encoder)), self._encoder)
        names, specs = _names(shapes), {}
        self.row_axes: dict[str, RowAxis] = {}
        for path, table in tables_in(nnx.merge(self.graph, shapes)["model"]).items():
            for parameter, dim in table.class_dims.items():
                for owner in ("model", "optimizer.opt_state.mu", "optimizer.opt_state.nu"):
                    name = ".".join(map(str, (owner, *path, parameter)))
                    self.row_axes[name] = RowAxis(dim, table.num_classes)
                    specs[name] = Layout.on(mesh.abstract_mesh, table.class_axis).class_spec(dim)
        self.shapes = jax.tree.unflatten(
            jax.tree.structure(shapes),
            (
                jax.ShapeDtypeStruct(
                    leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, specs.get(name, P()))
                )
                for name, leaf in zip(names, jax.tree.leaves(shapes), strict=True)
            ),
        )
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.shapes)

    def _build(self, split_encoder: Any) -> Any:
        encoder = None if split_encoder is None else nnx.merge(*split_encoder)
        for table in (
            [] if encoder is None else tables_in(encoder).values()
        ):  # Made under no mesh, or another.
            shards = Layout.on(self.mesh.abstract_mesh, table.class_axis).class_shards
            for name, dim in table.class_dims.items():
                rows = jnp.moveaxis(getattr(table, name)[...], dim, 0)[: table.num_classes]
                getattr(table, name).set_value(jnp.moveaxis(pad_rows(rows, shards), 0, dim))
        model, config = Model(self.record, encoder), self.record.config
        if not self._training:
            model.eval()
            return nnx.Dict(model=model)
        model.train()
        schedule = optax.linear_schedule(config.learning_rate, 0.0, self.record.total_steps)
        rule = getattr(optim, f"riemannian_{config.optimizer}")(
            schedule, weight_decay=config.weight_decay, stochastic_rounding=config.table_dtype != "float32"
        )
        return nnx.Dict(model=model, optimizer=nnx.Optimizer(model, rule, wrt=nnx.Param))

    @functools.cached_property
    def _makers(self) -> list[Any]:
        """A program for the model's arrays, and one for the optimizer's, after the draws' temporaries."""
        shardings = dict(zip(_names(self.shapes), jax.tree.leaves(self.shardings), strict=True))

        def make(owner: str, encoder: Any) -> dict[str, Array]:
            state = nnx.state(self._build(encoder))
            pairs = zip(_names(state), jax.tree.leaves(state), strict=True)
            return {name: leaf for name, leaf in pairs if name.startswith(owner)}

        return [
            jax.jit(
                functools.partial(make, owner),
                out_shardings={name: shardings[name] for name in shardings if name.startswith(owner)},
            )
            for owner in ("model", "optimizer")[: 1 + self._training]
        ]

    def trace_initial(self) -> list[jax.stages.Traced]:
        return [maker.trace(self._encoder) for maker in self._makers]

    def initial(self) -> nnx.State:
        """New arrays, each made where it belongs."""
        leaves: dict[str, Array] = {}
        for maker in self._makers:
            leaves |= jax.block_until_ready(maker(self._encoder))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), map(leaves.get, _names(self.shapes)))

    def array_shapes(self) -> Arrays:
        shapes = jax.eval_shape(arrays_of, self.shapes)
        return {
            name: jax.ShapeDtypeStruct(shapes[name].shape, shapes[name].dtype, sharding=sharding)
            for name, sharding in zip(_names(self.shapes), jax.tree.leaves(self.shardings), strict=True)
        }

    def state_of(self, arrays: Arrays) -> nnx.State:
        """Undoes `arrays_of`."""
        leaves = (
            jax.random.wrap_key_data(arrays[name], dtype=leaf.dtype) if _is_key(leaf) else arrays[name]
            for name, leaf in zip(_names(self.shapes), jax.tree.leaves(self.shapes), strict=True)
        )
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def model(self, state: nnx.State) -> Model:
        """A view of the weights, valid until `state` is donated."""
        return nnx.merge(self.graph, state, copy=True)["model"]

    def mismatch(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """What stands in the way of loading arrays of these shapes. Only their padding may differ."""
        for name, array in self.array_shapes().items():
            found, expected = shapes.get(name), list(array.shape)
            if found and name in self.row_axes and len(found) == len(expected):
                dim, count = self.row_axes[name]
                expected[dim] = max(found[dim], count)
            if found != tuple(expected):
                return (
                    f"holds {'nothing' if found is None else f'shape {found}'} for {name}, and this model "
                    f"needs {array.shape}; use the encoder and settings that it was trained with"
                )
        return None

    def inspect(self, arrays: Arrays) -> tuple[bool, dict[str, int]]:
        """Whether all values are finite, and a checksum of each array that its padding does not enter."""
        finite, sums = jax.device_get(_inspect(arrays, tuple(self.row_axes.items())))
        return bool(finite), {name: int(total) for name, total in sums.items()}


def _names(state: nnx.State) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return [jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value") for path in paths]


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def arrays_of(state: nnx.State) -> Arrays:
    leaves = (jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state))
    return dict(zip(_names(state), leaves, strict=True))


@functools.partial(jax.jit, static_argnums=1)
def _inspect(arrays: Arrays, row_axes: tuple[tuple[str, RowAxis], ...]) -> tuple[Array, dict[str, Array]]:
    def sums(name: str, x: Array) -> tuple[Array, Array]:
        x = x.astype(jnp.float32)
        bits = lax.bitcast_convert_type(x, jnp.uint32)
        if axis := dict(row_axes).get(name):
            bits = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis.dim) < axis.length, bits, 0)
        # As one reduction of two operands. For a plain sum, XLA's CPU compiler would store a whole table.
        zero, axes = jnp.uint32(0), tuple(range(x.ndim))
        operands = bits, (~jnp.isfinite(x)).astype(jnp.uint32)
        return lax.reduce(operands, (zero, zero), lambda a, b: (a[0] + b[0], a[1] | b[1]), axes)

    found = {name: sums(name, x) for name, x in arrays.items()}
    finite = ~jnp.stack([bad for _, bad in found.values()]).any()
    return lax.with_sharding_constraint((finite, {name: total for name, (total, _) in found.items()}), P())
