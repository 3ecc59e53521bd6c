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
    """A context in which an optimizer step reads and writes only some rows of large tables.

    Inside the block, each named table and its optimizer state hold only those rows. Take the gradient and
    call `optimizer.update` there; on leaving, the rows are written back. Under `jit`, with the model and the
    optimizer donated, nothing the size of a table is made or sent.

    The other rows and their moments stay bit for bit as they were, even with weight decay. Reading one of
    them inside the block gives NaN.

    Args:
        model: An nnx module that is or holds the tables.
        optimizer: The model's optimizer. It must use one of hypdist's Riemannian optimizers, alone or chained
            with transformations that keep no state for each parameter, such as clipping.
        ids: Maps each head or `Embedding` to the ids of the rows that the step uses. They may have any shape
            and may repeat; −1 is padding.

    Returns:
        A context manager, which yields nothing.

    Raises:
        ValueError: If the optimizer is of another kind, a table is not part of the model, or a table's points
            follow a learned curvature.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> table = hypdist.Embedding(5, 2, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(table, hypdist.riemannian_adam(0.1), wrt=nnx.Param)
        >>> before, ids = table.get_weights()["embedding"], jnp.array([3, 1])
        >>> with hypdist.touched_rows(table, optimizer, {table: ids}):
        ...     grads = nnx.grad(lambda table: table(ids).sum())(table)
        ...     _ = optimizer.update(table, grads)
        >>> (table.get_weights()["embedding"] != before).any(axis=1).tolist()
        [False, True, False, True, False]
    """
    arrays = {table: _row_arrays(model, optimizer, table) for table in ids}
    full_arrays = []
    try:
        for table, wanted in ids.items():
            layout = table.layout()
            wanted = jnp.asarray(wanted)
            size = min(wanted.size, table.num_classes)
            distinct_ids = functools.partial(_distinct, table.num_classes, size)
            # The table looks ids up in `touched` to find their rows in its narrowed arrays. It is replicated.
            table.touched = layout.run(distinct_ids, wanted, out_spec=())
            for variable, dim in arrays[table]:
                full = variable.get_value()
                variable.set_value(_take_or_put(take_rows, layout, dim, full, table.touched))
                full_arrays.append((table, variable, dim, full))
        yield
    finally:
        for table, variable, dim, full in full_arrays:
            rows = variable.get_value()
            variable.set_value(_take_or_put(put_rows, table.layout(), dim, full, table.touched, rows))
        for table in ids:
            table.touched = None


def _distinct(rows: int, size: int, ids: Array) -> Array:
    """The sorted, distinct ids that are in range for a table of `rows` rows, padded to `size`."""
    return distinct(jnp.where(ids < rows, ids, -1), size)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _take_or_put(
    function: Callable[..., Array], layout: Layout, dim: int, table: Array, *rest: Array
) -> Array:
    """Runs `function`, which is `take_rows` or `put_rows`, and shards the result along its row axis `dim`."""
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
    table.table()  # Raises if an enclosing touched_rows has narrowed it already.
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
    """Finds the moments `mu` and `nu` in the optimizer's state, whose other arrays must be scalars."""
    # `optax.MultiSteps` accumulates table-sized gradients, so it must be refused. The search does not look
    # inside its state, so a `RiemannianState` that it wraps is not found, and the check below fails.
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
