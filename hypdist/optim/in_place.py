"""The optimizer's step for one table, for code that applies it to a few rows at a time."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.errors import UsageError
from hypdist.kernels.blocks import Rows
from hypdist.optim.leaves import Leaf
from hypdist.optim.step import Scalars, Step
from hypdist.optim.transform import Riemannian
from hypdist.sharding.table import ShardedTable

Tables = tuple[Rows, ...]
"""Three dicts: a table's parameters, first moments and second moments. Moments not kept are left out."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowUpdate:
    """The optimizer's current step, as a pytree that can be applied to any rows of one table."""

    count: Array
    """The step's number, from 1."""
    learning_rate: Array
    steps: tuple[tuple[str, Step, float], ...] = dataclasses.field(metadata={"static": True})
    """For each of the table's parameters: its name, the `Step` that updates it, and its fixed curvature c."""

    def __call__(self, tables: Tables, gradient: Rows) -> Tables:
        """The new values of some rows, as the optimizer would give them. Rows come first in every array."""
        params, mus, nus = tables
        new_params: Rows = {}
        new_mus: Rows = {}
        new_nus: Rows = {}
        for name, step, c in self.steps:
            x = params[name]
            scalars = Scalars(self.count, self.learning_rate, jnp.asarray(c), jnp.asarray(c))
            change, (mu, nu) = step(x, gradient[name], (mus.get(name), nus.get(name)), scalars)
            new_params[name] = (x + change).astype(x.dtype)
            if mu is not None:
                new_mus[name] = mu
            if nu is not None:
                new_nus[name] = nu
        return new_params, new_mus, new_nus


class InPlace:
    """Lets the caller apply the optimizer's step to one table itself, a few rows at a time.

    `fused_step`, for example, updates each block of a head's rows as soon as it has that block's gradient,
    so the gradient of the whole table is never stored.

    Create it before `optimizer.update`, apply `self.update` to rows of `self.tables`, and `commit` the
    results after `optimizer.update`, which is given a zero gradient for the table. Under `jit` the
    optimizer's own work on the table is dropped, because `commit` replaces its results.
    """

    def __init__(self, model: nnx.Module, optimizer: nnx.Optimizer, table: ShardedTable) -> None:
        method = optimizer.tx.update
        if not isinstance(method, Riemannian):
            raise UsageError(
                "a fused step needs one of hypdist's Riemannian optimizers on its own; with a global-norm "
                "clip or any other optax transformation, take the gradient and call optimizer.update"
            )
        state = optimizer.opt_state
        trained = _trained_variables(model, optimizer)
        all_mus = dict(nnx.to_flat_state(state.mu)) if state.mu else {}
        all_nus = dict(nnx.to_flat_state(state.nu)) if state.nu else {}

        self._variables: tuple[dict[str, nnx.Variable], ...] = {}, {}, {}
        params, mus, nus = self._variables
        steps = []
        for name, value in table.table().items():
            parameter = getattr(table, name)
            if id(parameter) not in trained:
                raise UsageError(f"{type(table).__name__}.{name} is not among this optimizer's parameters")
            path, (leaf,) = trained[id(parameter)]  # A table's parameter holds just one array.
            if leaf.curvature_leaf is not None:
                raise UsageError(
                    f"a learned curvature moves every point of {type(table).__name__}.{name} once the whole "
                    "gradient is known; fix the curvature, or take the gradient and call optimizer.update"
                )
            # `RowUpdate` is given arrays with their rows first, however the table stores them.
            rows_first = dataclasses.replace(leaf, row_axis=0)
            steps.append((name, method.step_for(rows_first, value.ndim), leaf.c))
            params[name] = parameter
            if path in all_mus:
                mus[name] = all_mus[path]
            if path in all_nus:
                nus[name] = all_nus[path]

        count, learning_rate = method.schedule(state.step[...])
        self.update = RowUpdate(count, learning_rate, tuple(steps))
        self.tables: Tables = tuple(
            {name: variable[...] for name, variable in variables.items()} for variables in self._variables
        )

    def commit(self, tables: Tables) -> None:
        """Writes the updated parameters and moments into the model and the optimizer."""
        for variables, values in zip(self._variables, tables, strict=True):
            for name, variable in variables.items():
                variable.set_value(values[name])


def _trained_variables(model: nnx.Module, optimizer: nnx.Optimizer) -> dict[int, tuple[tuple, list[Leaf]]]:
    """Maps the `id` of each variable that the optimizer trains to its path and its arrays' `Leaf`s."""
    leaves = iter(optimizer.opt_state.leaves)
    return {
        id(variable): (path, [next(leaves) for _ in jax.tree.leaves(variable)])
        for path, variable in nnx.to_flat_state(nnx.state(model, optimizer.wrt))
    }
