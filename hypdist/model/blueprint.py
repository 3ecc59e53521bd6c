"""Works out the names, shapes and shardings of a model's and optimizer's arrays before allocating them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hypdist.model.module import Model
from hypdist.sharding import weights
from hypdist.sharding.arrays import (
    Arrays,
    RowAxis,
    arrays_of,
    filled,
    holders_of,
    inspected,
    metadata_of,
    names_of,
    row_axes_of,
    shape_mismatch,
)
from hypdist.sharding.draws import class_spec
from hypdist.sharding.layout import Axes, Layout, axis_names, pad_rows, round_up
from hypdist.sharding.table import Embedding, ShardedTable, tables_in

SplitModule = tuple[nnx.GraphDef, nnx.State]

_MODES = ("deterministic", "use_running_average")
"""The attributes that put a layer of flax in evaluation mode."""

SAME_MODEL = "use the encoder and settings that it was trained with"
"""The remedy for saved arrays that do not fit a blueprint."""


class Blueprint:
    """Describes a model's state on a mesh without allocating it, and can then create or check that state.

    The state has up to three parts: "model", "optimizer" and "texts". Create and use a blueprint inside
    `jax.set_mesh(mesh)`.

    Args:
        new_model: Builds the model. It is passed a copy of `own`, or None.
        mesh: The mesh that the arrays are sharded over.
        own: The user's own encoder, if any.
        rule: The optimizer. Without one, the state is only the model, in evaluation mode.
        texts: Whether training also keeps the table "texts": for each class, the part of its row in the head
            that came from encoding the class's text (see hypdist.training.class_texts).
    """

    def __init__(
        self,
        new_model: Callable[[nnx.Module | None], Model],
        mesh: Mesh,
        own: nnx.Module | None,
        rule: optax.GradientTransformation | None = None,
        texts: bool = False,
    ) -> None:
        self.mesh, self._new_model, self._rule, self._texts = mesh, new_model, rule, texts
        self._own = None if own is None else _placed(own, mesh)
        self.graph, shapes = jax.eval_shape(lambda own: nnx.split(self._build(own)), self._own)
        self.row_axes = row_axes_of(shapes)
        leaves = []
        for leaf, holder in zip(jax.tree.leaves(shapes), holders_of(shapes), strict=True):
            axes = metadata_of(holder).get("out_sharding") or ()
            leaves.append(
                jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, P(*axes)))
            )
        self.shapes: nnx.State = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.shapes)

    def _build(self, own: SplitModule | None) -> nnx.Dict:
        model = self._new_model(None if own is None else nnx.merge(*own))
        for table in tables_in(model).values():
            _fit_to_mesh(table, self.mesh)
        for _, node in nnx.iter_graph(model):
            if isinstance(node, nnx.Variable) and node.get_metadata().get("out_sharding"):
                node.set_metadata(out_sharding=_usable_axes(node, self.mesh))
        if self._rule is None:
            model.eval()
            return nnx.Dict(model=model)
        # Only layers whose mode is unset (None) go into training mode. `model.train()` would also switch
        # those that the user put in evaluation mode.
        for _, layer in nnx.iter_modules(model):
            for mode in _MODES:
                if getattr(layer, mode, False) is None:
                    setattr(layer, mode, False)
        parts = nnx.Dict(model=model, optimizer=nnx.Optimizer(model, self._rule, wrt=is_trained))
        if self._texts:
            parts["texts"] = texts = Embedding(
                model.head.num_classes, model.head.dim, rngs=nnx.Rngs(0), scale=0
            )
            _fit_to_mesh(texts, self.mesh)
        return parts

    @functools.cached_property
    def _makers(self) -> list[jax.stages.Wrapped]:
        """A jitted initialiser for each part of the state, the model's first.

        They are separate so that the temporaries of drawing the model's random weights are freed before the
        optimizer's arrays are allocated.
        """
        shardings = dict(zip(names_of(self.shapes), jax.tree.leaves(self.shardings), strict=True))

        def make(part: str, own: SplitModule | None) -> dict[str, Array]:
            state = nnx.state(self._build(own))
            pairs = zip(names_of(state), jax.tree.leaves(state), strict=True)
            return {name: leaf for name, leaf in pairs if name.startswith(part)}

        return [
            jax.jit(
                functools.partial(make, part),
                out_shardings={name: shardings[name] for name in shardings if name.startswith(part)},
            )
            for part in self.shapes
        ]

    def trace_initial(self) -> list[jax.stages.Traced]:
        """Traces the programs that `initial` runs, without running them."""
        return [maker.trace(self._own) for maker in self._makers]

    def initial(self) -> nnx.State:
        """Creates the initial state, with each array already sharded."""
        leaves: dict[str, Array] = {}
        for maker in self._makers:
            leaves |= jax.block_until_ready(maker(self._own))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), map(leaves.get, names_of(self.shapes)))

    def array_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape, dtype and sharding of each array that `arrays_of` gives for this state."""
        shapes = jax.eval_shape(arrays_of, self.shapes)
        return {
            name: jax.ShapeDtypeStruct(shapes[name].shape, shapes[name].dtype, sharding=sharding)
            for name, sharding in zip(names_of(self.shapes), jax.tree.leaves(self.shardings), strict=True)
        }

    def state_of(self, arrays: Arrays) -> nnx.State:
        """Undoes `arrays_of`."""
        return filled(self.shapes, arrays)

    def model(self, state: nnx.State) -> Model:
        """A view of the weights, valid until `state` is donated."""
        return nnx.merge(self.graph, state, copy=True)["model"]

    def mismatch(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Says why saved arrays of these shapes cannot be loaded, or returns None if they can."""
        wanted = {name: array.shape for name, array in self.array_shapes().items()}
        found = shape_mismatch(shapes, None, wanted, self.row_axes)
        return found and f"{found}; {SAME_MODEL}"

    @functools.cached_property
    def _given_non_finite(self) -> frozenset[str]:
        """The arrays of the user's encoder that held inf or NaN from the start, such as an attention mask."""
        given = {} if self._own is None else arrays_of(self._own[1])
        finite = inspected(given, {})[0]
        return frozenset(f"model.encoder.{name}" for name in given if not finite[name])

    def inspect(self, arrays: Arrays) -> tuple[bool, dict[str, int]]:
        """Returns whether training has kept all values finite, and a checksum for each array.

        The checksums leave out the padding, so they are the same on any mesh.
        """
        finite, checksums = inspected(arrays, self.row_axes)
        sound = all(finite[name] or name in self._given_non_finite for name in arrays)
        return sound, checksums


def is_trained(_: object, variable: object) -> bool:
    """An nnx filter, of (path, variable), for the parameters that the optimizer updates: those not frozen."""
    return isinstance(variable, nnx.Param) and not variable.get_metadata().get("frozen")


def _placed(own: nnx.Module, mesh: Mesh) -> SplitModule:
    """Puts the user's encoder on the mesh: replicated if it is small, else with its weights sharded."""
    if sum(x.size for x in jax.tree.leaves(nnx.state(own, nnx.Param))) <= weights.LARGE:
        return jax.device_put(nnx.split(own), NamedSharding(mesh, P()))
    own = nnx.clone(own)
    weights.annotate(own)
    graph, state = nnx.split(own)
    layouts = (
        NamedSharding(
            mesh, P(*weights.sliced(leaf.shape)) if metadata_of(holder).get("out_sharding") else P()
        )
        for leaf, holder in zip(jax.tree.leaves(state), holders_of(state), strict=True)
    )
    return graph, jax.device_put(state, jax.tree.unflatten(jax.tree.structure(state), layouts))


def frozen_layers(encoder: nnx.Module) -> int:
    """Counts the layers in evaluation mode, such as dropout that is off. Their weights may still train."""
    return sum(any(getattr(layer, mode, None) for mode in _MODES) for _, layer in nnx.iter_modules(encoder))


def _fit_to_mesh(table: ShardedTable, mesh: Mesh) -> None:
    """Pads a table's class axis to split evenly over this mesh, and records its sharding and true length.

    The table may have been built under no mesh, or under one that pads differently.
    """
    shards = Layout.on(mesh.abstract_mesh, table.class_axis).class_shards
    for name, dim in table.class_dims.items():
        parameter = getattr(table, name)
        if parameter.shape[dim] != round_up(table.num_classes, shards):
            rows = jnp.moveaxis(parameter[...], dim, 0)[: table.num_classes]
            parameter.set_value(jnp.moveaxis(pad_rows(rows, shards), 0, dim))
        spec = class_spec(table.class_axis, dim, parameter.ndim)
        parameter.set_metadata(out_sharding=spec, rows=RowAxis(dim, table.num_classes))


def _usable_axes(variable: nnx.Variable, mesh: Mesh) -> tuple[Axes, ...]:
    """A variable's `out_sharding`, without the axes that this mesh lacks or that would split it unevenly."""
    spec: list[Axes] = []
    for size, axes in zip(variable.shape, variable.get_metadata("out_sharding"), strict=False):
        names = tuple(name for name in axis_names(axes) if name in mesh.axis_names)
        spec.append(names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None)
    return tuple(spec)
