"""Row-sparse steps: tables and their optimizer state, narrowed to the rows that a batch touches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError
from hypdist.manifolds.parameters import LearnedTag
from hypdist.optim.transform import RiemannianState
from hypdist.sharding.layout import Layout
from hypdist.sharding.rows import distinct, put_rows, take_rows
from hypdist.sharding.table import ShardedTable


@contextlib.contextmanager
def touched_rows(
    model: nnx.Module, optimizer: nnx.Optimizer, ids: Mapping[ShardedTable, ArrayLike]
) -> Iterator[None]:
    """Inside the block, each of these heads and `Embedding`s holds only the rows with its `ids`.

    So does its optimizer state. Take the gradient and call `optimizer.update` inside; on leaving, the rows
    are written back. Under `jit`, with the model and the optimizer donated, nothing the size of a table is
    made or sent. The other rows and their moments stay bit for bit as they were, weight decay or not.

    Ids may have any shape, and may repeat; −1 is none. Using a row that is not among them gives NaN.
    """
    arrays = {table: _row_arrays(model, optimizer, table) for table in ids}
    wholes = []
    for table, wanted in ids.items():
        layout, wanted = table.layout(), jnp.asarray(wanted)
        size = min(wanted.size, table.num_classes)
        table.touched = layout.run(functools.partial(_distinct, table.num_classes, size), wanted, out_spec=())
        for variable, dim in arrays[table]:
            wholes.append((table, variable, dim, variable.get_value()))
            variable.set_value(_move(take_rows, layout, dim, variable.get_value(), table.touched))
    try:
        yield
    finally:
        for table, variable, dim, whole in wholes:
            variable.set_value(
                _move(put_rows, table.layout(), dim, whole, table.touched, variable.get_value())
            )
        for table in ids:
            table.touched = None


def _distinct(rows: int, size: int, ids: Array) -> Array:
    return distinct(jnp.where(ids < rows, ids, -1), size)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _move(function: Callable[..., Array], layout: Layout, dim: int, table: Array, *rest: Array) -> Array:
    return layout.run(
        lambda table, *rest: function(layout, table, dim, *rest),
        table,
        *rest,
        out_spec=tuple(layout.class_spec(dim)),
    )


def _row_arrays(
    model: nnx.Module, optimizer: nnx.Optimizer, table: ShardedTable
) -> list[tuple[nnx.Variable, int]]:
    """The table's parameters and their moments, each with its row axis."""
    if not isinstance(table, ShardedTable):
        raise UsageError(f"touched_rows narrows hypdist's heads and Embeddings, not {type(table).__name__}")
    table.table()  # Refuses one that is narrowed already.
    paths = {id(variable): path for path, variable in nnx.to_flat_state(nnx.state(model))}
    moments = dict(nnx.to_flat_state(_riemannian_moments(optimizer)))
    arrays = []
    for name, dim in table.class_dims.items():
        parameter = getattr(table, name)
        if id(parameter) not in paths:
            raise UsageError(f"this {type(table).__name__} is not part of the model given to touched_rows")
        if isinstance(parameter.get_metadata().get("curvature"), LearnedTag):
            raise UsageError(
                f"a learned curvature moves every point of {type(table).__name__}.{name}, so its rows cannot "
                "be updated sparsely; fix the curvature, or update all rows"
            )
        path = paths[id(parameter)]
        found = (moments.get((kind, *path)) for kind in ("mu", "nu"))
        arrays += [(variable, dim) for variable in (parameter, *found) if variable is not None]
    return arrays


def _riemannian_moments(optimizer: nnx.Optimizer) -> nnx.State:
    parts = jax.tree.leaves(
        optimizer.opt_state,
        is_leaf=lambda node: isinstance(node, RiemannianState | optax.MultiStepsState),
    )
    states = [part for part in parts if isinstance(part, RiemannianState)]
    others = jax.tree.leaves([part for part in parts if not isinstance(part, RiemannianState)])
    if len(states) != 1 or any(jnp.ndim(other) for other in others):
        raise UsageError(
            "touched_rows needs one of hypdist's Riemannian optimizers, alone or chained with "
            "transformations that keep no state for each parameter"
        )
    return nnx.State({kind: getattr(states[0], kind) or {} for kind in ("mu", "nu")})
