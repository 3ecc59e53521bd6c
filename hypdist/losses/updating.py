"""A loss fused with the optimizer's step for the head.

The backward pass updates each block of classes as soon as it has that block's gradient, so the gradient of
the whole table (the head's parameters) is never held in memory.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows, Table
from hypdist.kernels.stream import Sink
from hypdist.kernels.tile import Planes, Summary
from hypdist.losses.plan import Constants, LossPlan
from hypdist.losses.streamed import Call, Objective, ScoredRows, Targets, Terms, shard_terms, walk_inputs
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of, vary, varying_axes

Tables = tuple[Rows, ...]
"""The head's parameters, followed by any optimizer state that is laid out like them, such as moments."""


class Update(Protocol):
    """An optimizer's step for a block of classes.

    The callable is itself an argument of `jit`, so it must be a pytree. Its leaves, such as the learning
    rate, must be scalars.
    """

    def __call__(self, tables: Tables, gradient: Rows) -> Tables:
        """The block's new parameters and state. Axis 0 of every array runs over its classes."""


class Updated(NamedTuple):
    """Each row's loss before the step, and the tables after it."""

    losses: Array
    tables: Tables
    squared_gradient: Array
    """The squared length of the table's gradient."""


def update_while_scoring(
    call: Call, weights: Array | None, tables: Tables, update: Update
) -> tuple[Array, Updated]:
    """Computes the losses, and applies `update` to `tables` with the gradient of Σ weights · losses.

    Without `weights`, that sum is the mean over the rows that have a loss. `call` must have no sample.

    Returns:
        A scalar to differentiate in place of that sum, and the losses with the updated tables. The scalar's
        value means nothing, but its gradient for `call.x` and `call.constants` is the sum's.
    """
    arrays = lax.stop_gradient((call.head, call.x, call.labels, call.constants, weights, tables, update))
    updated, gradients = _update(*arrays, call.plan, call.objective)
    # The gradients are constants here, so the derivative of Σ gradient · value hands them to the caller.
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves((call.x, call.constants)), strict=True)
    return sum((jnp.sum(gradient * value) for gradient, value in pairs), jnp.zeros(())), updated


@functools.partial(jax.jit, static_argnames=("plan", "objective"))
def _update(
    head: Head,
    x: Array,
    labels: Targets,
    constants: Constants,
    weights: Array | None,
    tables: Tables,
    update: Update,
    plan: LossPlan,
    objective: Objective,
) -> tuple[Updated, tuple[Array, Constants]]:
    """Runs the step on the mesh. Returns its result, and the gradients of x and the constants."""
    layout = plan.layout
    specs = tuple({name: plan.table_specs(head)[name] for name in table} for table in tables)
    updated_specs = Updated(layout.batch_spec, specs, P())  # type: ignore[arg-type]
    on_devices = plan.on_each_device(
        functools.partial(_device_update, plan, head, objective),
        head,
        out_specs=(updated_specs, layout.batch_spec, P()),  # For (updated, d_points, d_constants).
        table_specs=(specs, P()),  # For (tables, update).
    )

    def run(
        x: Array, labels: Targets, constants: Constants, weights: Array | None, tables: Tables, update: Update
    ) -> Any:
        rows = ScoredRows.of(labels.flat(plan.rows), head, objective)
        dtype = constants.c.dtype
        num_scored = rows.scored.sum(dtype=dtype)
        weights = 1 / jnp.maximum(num_scored, 1) if weights is None else plan.rows.flatten(weights)[:, 0]
        weights = pad_rows(jnp.where(rows.scored, weights, 0).astype(dtype), layout.batch_shards)
        points, pull_back, targets = jax.vjp(
            lambda x, c: rows.batch(head, plan.rows.flatten(x), c, layout.batch_shards),
            x,
            constants.c,
            has_aux=True,
        )
        updated, d_points, d_constants = on_devices((points, targets, weights), (tables, update), constants)
        d_x, d_c = pull_back(d_points)
        losses = plan.rows.restore(rows.losses(updated.losses))
        d_constants = d_constants._replace(c=d_constants.c + d_c)  # c shapes both the classes and the points.
        return updated._replace(losses=losses), (d_x, d_constants)

    stored_specs = jax.tree.map(lambda array: P(*spec_of(array)), tables)
    out_specs = Updated(P(*spec_of(x)[:-1]), stored_specs, P()), (P(*spec_of(x)), P())  # type: ignore[arg-type]
    return layout.run_as(out_specs, run, x, labels, constants, weights, tables, update)


class _Carry(NamedTuple):
    """What the backward pass carries from one block of classes to the next."""

    tables: Tables
    block: Tables
    """The block to update next, which the previous iteration read from `tables`.

    If an iteration read its own block, XLA would fuse the read of one array into the write of another, and
    then copy both whole arrays to keep them apart.
    """
    square: Array
    """The squared length of the gradient so far."""

    @classmethod
    def at(cls, table: Table, tables: Tables, index: Array, square: Array) -> _Carry:
        """The carry whose next block is the one at `index`."""
        return cls(tables, tuple(table.read(whole, index) for whole in tables), square)


def _device_update(
    plan: LossPlan,
    head: Head,
    objective: Objective,
    batch: tuple[Points, Targets, Array],
    state: tuple[Tables, Update],
    constants: Constants,
    start: Array,
) -> tuple[Updated, Points, Constants]:
    """Runs the loss's forward and backward pass on one device, and updates its shard block by block.

    The chain rule is applied by hand: from the losses to the terms, and from those to the points and classes.
    `Terms.all_reduce` is not differentiated. It sums the shards' terms, so the cotangent of each shard's
    terms is that of the sum.

    Returns:
        The step's result, and the gradients of the points and the constants.
    """
    points, labels, weights = batch
    tables, update = state
    layout = plan.layout
    walk = plan.walk(head)
    table = walk.table
    inputs = walk_inputs(walk, points, labels, constants, start)

    label_planes = walk.targets(inputs, tables[0])
    if objective.additive:  # No forward pass: the backward one finds `total`, which is added at the end.
        other_classes, kept = Summary.empty(inputs.queries.time), None
    else:
        other_classes, kept = walk.forward(inputs, tables[0], keep=True)

    def local_terms(points: Points, label_planes: Planes) -> Terms:
        return shard_terms(walk, objective.margin, points, labels, start, other_classes, label_planes)

    terms, pull_terms = jax.vjp(local_terms, points, label_planes)
    terms = terms.all_reduce(layout.class_axes)
    losses = objective(terms)

    # The sum is the same on all shards, but `pull_terms` takes cotangents that are typed as varying.
    terms = vary(terms, varying_axes(inputs))
    _, pull_losses = jax.vjp(objective, terms)
    (d_terms,) = pull_losses(weights)
    d_points, d_label_planes = pull_terms(d_terms)

    def write(carry: _Carry, index: Array, _: Rows, gradient: Rows) -> _Carry:
        """Updates the block `index`, and reads the next. The backward pass goes from last to first."""
        stepped = update(carry.block, gradient)
        # The last block may overlap the one before it. So that the shared classes are not updated twice,
        # `table.own` keeps their old values here.
        new = jax.tree.map(functools.partial(table.own, index), stepped, carry.block)
        tables = tuple(table.write(whole, index, part) for whole, part in zip(carry.tables, new, strict=True))
        squares = (jnp.sum(jnp.square(part.astype(losses.dtype))) for part in gradient.values())
        return _Carry.at(table, tables, jnp.maximum(index - 1, 0), sum(squares, carry.square))

    square = vary(jnp.zeros((), losses.dtype), varying_axes(tables))
    carry = _Carry.at(table, tables, jnp.int32(table.count - 1), square)
    sink = Sink(carry, read=lambda carry, _: carry.block[0], write=write, batch_axes=layout.batch_axes)
    # `peak` has no gradient. Its slot gives the kernels the global peak, which `mass` is relative to.
    d_other_classes = d_terms.other_classes._replace(peak=terms.other_classes.peak)
    pulled = walk.backward(inputs, kept, (d_other_classes, d_label_planes), sink)

    # So far `d_points` has only the labels' part of the gradient. Add that of the kernels' sums.
    d_points = d_points._replace(
        time=d_points.time + pulled.queries.time[:, None], space=d_points.space + pulled.queries.space
    )
    tables, _, square = pulled.carry
    total = pulled.summary.total if objective.additive else None
    # `square` needs no sum over the batch axes, as `walk.backward` summed each block's gradient over them.
    square, total, d_points, d_constants = lax.psum(
        (square, total, d_points, pulled.constants), layout.class_axes
    )
    updated = Updated(losses if total is None else losses + total, tables, square)
    return updated, d_points, lax.psum(d_constants, layout.batch_axes)
