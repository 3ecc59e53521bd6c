"""A table's share of an optimizer's step, for code that applies it to a few rows at a time."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Rows
from hypdist.optim.step import Scalars, Step
from hypdist.optim.transform import Riemannian
from hypdist.sharding.table import ShardedTable

Tables = tuple[Rows, ...]
"""A table's parameters, their first moments and their second. A moment that is not kept has no entries."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowUpdate:
    count: Array
    rate: Array
    steps: tuple[tuple[str, Step, float], ...] = dataclasses.field(metadata={"static": True})
    """Each parameter's name, step and c."""

    def __call__(self, tables: Tables, gradient: Rows) -> Tables:
        """The new values of some rows, as the optimizer would give them. Rows come first in every array."""
        new: Tables = {}, {}, {}
        for name, step, c in self.steps:
            x, mu, nu = (table.get(name) for table in tables)
            assert x is not None
            scalars = Scalars(self.count, self.rate, jnp.asarray(c), jnp.asarray(c))
            change, moments = step(x, gradient[name], (mu, nu), scalars)
            for table, value in zip(new, ((x + change).astype(x.dtype), *moments), strict=True):
                if value is not None:
                    table[name] = value
        return new


class InPlace:
    """Make it before `optimizer.update`, and `commit` after.

    That update sees a zero gradient for the table. Under `jit` its work on the table is dropped, because
    `commit` replaces the results.
    """

    def __init__(self, model: nnx.Module, optimizer: nnx.Optimizer, table: ShardedTable) -> None:
        method, state = optimizer.tx.update, optimizer.opt_state
        if not isinstance(method, Riemannian):
            raise UsageError(
                "a fused step needs one of hypdist's Riemannian optimizers on its own; with a global-norm "
                "clip or any other optax transformation, take the gradient and call optimizer.update"
            )
        trained = list(nnx.to_flat_state(nnx.state(model, optimizer.wrt)))
        moments = [dict(nnx.to_flat_state(tree)) if tree else {} for tree in (state.mu, state.nu)]
        leaves = iter(state.leaves)
        notes = {
            id(variable): (path, [next(leaves) for _ in jax.tree.leaves(variable)])
            for path, variable in trained
        }
        self._variables: tuple[dict[str, nnx.Variable], ...] = {}, {}, {}
        steps = []
        for name, value in table.table().items():
            if id(parameter := getattr(table, name)) not in notes:
                raise UsageError(f"{type(table).__name__}.{name} is not among this optimizer's parameters")
            path, (leaf,) = notes[id(parameter)]
            if leaf.curvature_leaf is not None:
                raise UsageError(
                    f"a learned curvature moves every point of {type(table).__name__}.{name} once the whole "
                    "gradient is known; fix the curvature, or take the gradient and call optimizer.update"
                )
            steps.append((name, method.step(dataclasses.replace(leaf, row_axis=0), value.ndim), leaf.c))
            for found, variable in zip(
                self._variables, (parameter, *(m.get(path) for m in moments)), strict=True
            ):
                if variable is not None:
                    found[name] = variable
        self.update = RowUpdate(*method.clock(state.step[...]), tuple(steps))
        self.tables: Tables = tuple(
            {name: one[...] for name, one in kind.items()} for kind in self._variables
        )

    def commit(self, tables: Tables) -> None:
        for variables, values in zip(self._variables, tables, strict=True):
            for name, variable in variables.items():
                variable.set_value(values[name])
