"""Row-sparse steps: tables and their optimizer state, narrowed to the rows that a batch touches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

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
from hypdist.sharding.table import ShardedTable, tables_in

RowIds = ArrayLike | Sequence[ArrayLike]


@contextlib.contextmanager
def touched_rows(
    model: nnx.Module, optimizer: nnx.Optimizer, ids: Mapping[ShardedTable, RowIds]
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
            and may repeat; −1 is padding. For a tied table, which has several uses, give a tuple with the ids
            of each use. Tables that share a parameter all get the rows that are named for any of them.

    Returns:
        A context manager, which yields nothing.

    Raises:
        ValueError: If the optimizer is of another kind, or a table is not part of the model, is tied to a
            module that is not hypdist's, or has points that follow a learned curvature.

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
    groups = [(tables, _row_arrays(model, optimizer, tables)) for tables in _tied_groups(model, ids)]
    with contextlib.ExitStack() as on_leaving:
        for tables, arrays in groups:
            layout = tables[0].layout()
            wanted = [array for table in tables if table in ids for array in _id_arrays(ids[table])]
            rows = max(table.num_classes for table in tables)
            touched = layout.run(functools.partial(_distinct, rows), wanted, out_spec=())
            for table in tables:
                table.touched = touched  # It looks ids up here, to find their rows in its narrowed arrays.
                on_leaving.callback(setattr, table, "touched", None)
            for variable, dim in arrays:
                on_leaving.enter_context(_narrowed(variable, layout, dim, touched))
        yield


@contextlib.contextmanager
def _narrowed(variable: nnx.Variable, layout: Layout, dim: int, ids: Array) -> Iterator[None]:
    """A context in which the variable holds only the rows `ids` of its axis `dim`."""
    full = variable.get_value()
    variable.set_value(_take_or_put(take_rows, layout, dim, full, ids))
    try:
        yield
    finally:
        variable.set_value(_take_or_put(put_rows, layout, dim, full, ids, variable.get_value()))


def _tied_groups(model: nnx.Module, named: Iterable[ShardedTable]) -> list[list[ShardedTable]]:
    """Groups each named table with the model's others that share a parameter with it."""

    def parameters(table: ShardedTable) -> set[int]:
        return {id(getattr(table, name)) for name in table.class_dims}

    groups: list[list[ShardedTable]] = []
    for table in named:
        if not isinstance(table, ShardedTable):
            raise UsageError(
                f"touched_rows narrows hypdist's heads and Embeddings, not {type(table).__name__}"
            )
        if any(table in group for group in groups):
            continue
        group = [table]
        for member in group:  # It grows as it is walked, so a tie through a third table is found too.
            others = (other for other in tables_in(model).values() if other not in group)
            group += [other for other in others if parameters(other) & parameters(member)]
        groups.append(group)
    return groups


def _id_arrays(ids: RowIds) -> list[Array]:
    """Tells a sequence of arrays, whose shapes may differ, from one array that is written as a list."""
    if isinstance(ids, Sequence) and any(getattr(part, "ndim", 0) for part in ids):
        return [jnp.asarray(part) for part in ids]
    return [jnp.asarray(ids)]


def _distinct(rows: int, arrays: list[Array]) -> Array:
    """The sorted, distinct ids that are in range for a table of `rows` rows, padded to a static size."""
    ids = jnp.concatenate([array.astype(jnp.int32).reshape(-1) for array in arrays])
    return distinct(jnp.where(ids < rows, ids, -1), min(len(ids), rows))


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
    model: nnx.Module, optimizer: nnx.Optimizer, tables: list[ShardedTable]
) -> list[tuple[nnx.Variable, int]]:
    """The tables' parameters and their moments, each once and with its row axis."""
    paths = {id(variable): path for path, variable in nnx.to_flat_state(nnx.state(model))}
    moments = dict(nnx.to_flat_state(_riemannian_moments(optimizer)))
    arrays: dict[int, tuple[nnx.Variable, int]] = {}
    for table in tables:
        table.table()  # Raises if an enclosing touched_rows has narrowed it already.
        kind = type(table).__name__
        for name, dim in table.class_dims.items():
            parameter = getattr(table, name)
            if id(parameter) not in paths:
                raise UsageError(f"this {kind} is not part of the model given to touched_rows")
            if isinstance(parameter.get_metadata().get("curvature"), LearnedTag):
                raise UsageError(
                    f"a learned curvature moves every point of {kind}.{name}, so its rows cannot be updated "
                    "sparsely; fix the curvature, or update all rows"
                )
            _require_no_other_holder(model, parameter)
            found = (moments.get((moment, *paths[id(parameter)])) for moment in ("mu", "nu"))
            arrays |= {id(one): (one, dim) for one in (parameter, *found) if one is not None}
    return list(arrays.values())


def _require_no_other_holder(model: nnx.Module, parameter: nnx.Variable) -> None:
    """Only hypdist's tables find a row by its id once it is narrowed. An `nnx.Embed` would read another."""
    for _, module in nnx.iter_modules(model):
        if not isinstance(module, ShardedTable) and any(held is parameter for held in vars(module).values()):
            raise UsageError(
                f"this table is tied to the module {type(module).__name__}, which would read the wrong rows "
                "inside touched_rows; tie it to a hypdist.Embedding, or read it with lookup"
            )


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
