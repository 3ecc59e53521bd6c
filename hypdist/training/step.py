"""One training step."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Batch, ClassTexts
from hypdist.encoders.running import hide_padding
from hypdist.encoders.updates import EncoderUpdate
from hypdist.heads.base import Head
from hypdist.kernels.selection import Implementation
from hypdist.losses.frequencies import Frequencies
from hypdist.model.blueprint import Blueprint, is_trained
from hypdist.model.module import Lifted, Model
from hypdist.model.objectives import LossInputs, LossSpec
from hypdist.optim import touched_rows
from hypdist.runs.spec import RunSpec
from hypdist.sharding.table import ShardedTable
from hypdist.training.class_texts import TextParts
from hypdist.training.negatives import step_sample
from hypdist.training.rehearsal import Rehearsal
from hypdist.training.updates import Scored, head_update

_REHEARSING = 2**32 - 2
"""Folded into the seed, to keep these draws apart from the weights, the dropout and the negatives."""


class Report(NamedTuple):
    """One step's metrics. The first four are summed over the rows that are not padding."""

    examples: Array
    loss: Array
    radius: Array
    """The distance of the head's input from the origin."""
    capped: Array
    """How many rows hit the cap on that distance."""
    gradient_norm: Array
    c: Array
    """The model's curvature, which may be learned."""
    spread: Array
    """The variance of the encoder's output across rows, over its mean square. 0 if all rows get the same."""
    signal: Array
    """The number of a signal that any process has caught, or 0."""


class _ScoredRows(NamedTuple):
    """The rows that the loss scores.

    A row with more labels than fit the batch's array of labels is cut into parts, each scored as a row. The
    first part keeps the row's place, and the others come after the batch's own rows.
    """

    real: Array
    """Which of the batch's own rows are not padding."""
    owners: Array | None
    """For each part, the batch's row that it belongs to. None if no row is cut."""
    labels: Array
    excluded: Array | None
    """The classes that each part leaves out of its loss, padded with −1."""
    shares: Array
    """Each part's share of its row's loss."""
    weights: Array
    """Each part's weight in the batch's mean loss."""

    @classmethod
    def of(cls, batch: Batch, loss: LossSpec) -> _ScoredRows:
        labels, excluded, overflow = _replicated((batch.labels, batch.excluded, batch.overflow))
        real = labels[:, 0] >= 0
        weights = real / jnp.maximum(real.sum(), 1)
        if overflow is None:
            return cls(real, None, labels, excluded, real, weights)
        owners, labels, shares = loss.in_parts(
            jnp.concatenate([jnp.arange(len(real)), overflow.owners]),
            jnp.concatenate([labels, overflow.labels]),
            len(real),
        )
        excluded = None if excluded is None else excluded[owners]
        return cls(real, owners, labels, excluded, shares, weights[owners] * shares)

    def with_rehearsed(self, labels: Array, weight: float) -> _ScoredRows:
        """With made-up rows of these classes last. Together they have this weight, and the real rows 1."""

        def longer(ids: Array) -> Array:
            return jnp.pad(ids, [(0, len(labels)), (0, 0)], constant_values=-1)

        return self._replace(
            labels=longer(self.labels).at[len(self.labels) :, 0].set(labels),
            excluded=None if self.excluded is None else longer(self.excluded),
            shares=jnp.pad(self.shares, (0, len(labels))),
            weights=jnp.append(self.weights, jnp.full(len(labels), weight / len(labels))),
        )

    def for_each_part(self, x: Array) -> Array:
        """Given an entry for each of the batch's rows, gives each part its row's entry."""
        return x if self.owners is None else x[self.owners]


class _Forward(NamedTuple):
    """What the forward pass finds besides the loss."""

    scored: Scored
    lifted: Lifted
    spread: Array
    moved: tuple[Head, Array] | None
    """From `TextParts.moved`."""


def encoder_update(blueprint: Blueprint, run: RunSpec) -> type[EncoderUpdate]:
    return run.model.encoder.update(blueprint.model(blueprint.shapes).encoder, run.updates_in_place)


def compiled_step(
    blueprint: Blueprint,
    run: RunSpec,
    implementation: Implementation = "auto",
    rehearsal: Rehearsal | None = None,
) -> jax.stages.Wrapped:
    """Maps (state, batch, signals, frequencies) to (state, `Report`), and donates the state.

    `signals` has each device's number of a signal that its process caught, or 0. Passing through the step,
    it reaches all processes at the same point without a collective of its own. `frequencies` is from
    `step_frequencies`. It is an argument because a constant of its size would be compiled into the program.
    """
    update_encoder, update_head = encoder_update(blueprint, run), head_update(run)

    def step(
        state: nnx.State, batch: Batch, signals: Array, frequencies: Frequencies | None = None
    ) -> tuple[nnx.State, Report]:
        before = jax.tree.leaves(state)
        parts = nnx.merge(blueprint.graph, state)
        model, optimizer = parts["model"], parts["optimizer"]
        rows = _ScoredRows.of(batch, run.model.loss)
        if rehearsal:
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.key(run.data.seed), _REHEARSING), optimizer.step[...]
            )
            made_up = rehearsal.rows(model, key, run.data.step_rows)
            rows = rows.with_rehearsed(made_up.labels, rehearsal.weight)
        sample = step_sample(
            run, model.head.num_classes, rows.labels, batch.classes, frequencies, optimizer.step[...]
        )
        # The texts of some classes may go through the encoder too, after the batch's rows.
        groups: list[Batch | ClassTexts] = [batch] if batch.classes is None else [batch, batch.classes]
        inputs = [hide_padding(model.encoder, group.features, group.rows) for group in groups]
        texts = None if batch.classes is None else TextParts.of(batch.classes, parts["texts"])
        # These two say how each is updated: by the optimizer from a gradient, or in place, row by row.
        encoder = update_encoder(model.encoder, model, optimizer, inputs)
        head = update_head(model, optimizer, sample)

        def mean_loss(model: Model, computed: Array | None) -> tuple[Array, _Forward]:
            """`computed` is what an encoder that is updated in place has worked out beforehand, or None.

            It is an argument so that the step gets its gradient, which `encoder.apply` needs.
            """
            outputs = encoder.output(
                lambda features: model.activations(features, run.data.accumulate), computed
            )
            of_rows, of_texts = outputs[: len(rows.real)], outputs[len(rows.real) :]
            moved = None if texts is None else texts.moved(model, of_texts)
            lifted = model.lifted(of_rows)
            x = rows.for_each_part(lifted.x)
            if rehearsal:
                x = jnp.concatenate([x, model.lifted(made_up.as_long_as(of_rows, rows.real)).x])
            scoring_head = model.head if moved is None else moved[0]
            given = (scoring_head, x, rows.labels, model.c())
            call = run.model.loss.call(LossInputs(given, sample, implementation, rows.excluded))
            loss, scored = head.score(call, rows.weights)
            return loss, _Forward(scored, lifted, _spread(of_rows, rows.real), moved)

        # A user's optimizer may keep any state, and so gets whole tables.
        touched = {} if run.optimizer.optimizer == "own" else encoder.touched | head.touched
        with touched_rows(model, optimizer, touched):
            gradient = nnx.grad(mean_loss, argnums=(nnx.DiffState(0, is_trained), 1), has_aux=True)
            (grads, d_computed), forward = gradient(model, encoder.computed)
            if texts is not None:
                texts.keep(model, parts["texts"], *forward.moved)
            optimizer.update(model, grads)
        # The updates in place. Each gives the squared length of the gradient that it has applied.
        square = head.apply(forward.scored) + encoder.apply(d_computed)
        square += _squared_length(grads, without={"head": head.in_place, "encoder": encoder.in_place})
        new = rehearsal.restrained(blueprint, before, nnx.state(parts)) if rehearsal else nnx.state(parts)
        return new, _report(rows, forward, jnp.sqrt(square), model, signals)

    return jax.jit(step, donate_argnums=0, out_shardings=(blueprint.shardings, P()))


def _replicated(tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, P())


def _spread(outputs: Array, real: Array) -> Array:
    outputs = jax.lax.stop_gradient(outputs).astype(jnp.float32)
    variance = jnp.var(outputs, axis=0, where=real[:, None]).sum()
    square = jnp.mean(outputs * outputs, axis=0, where=real[:, None]).sum()
    return jnp.where(real.sum() > 1, variance / jnp.maximum(square, 1e-30), 1)


def _squared_length(grads: nnx.State, without: dict[str, ShardedTable | None]) -> Array:
    """The gradient's squared norm, leaving out the tables in `without`, which were updated in place.

    Their gradients here are all zeros, which XLA would write to memory just to measure them.
    """
    paths = {(name, parameter) for name, table in without.items() if table for parameter in table.class_dims}
    return optax.tree.norm(nnx.filter_state(grads, lambda path, _: path not in paths), squared=True)


def _report(
    rows: _ScoredRows, forward: _Forward, gradient_norm: Array, model: Model, signals: Array
) -> Report:
    return Report(
        examples=rows.real.sum(),
        loss=jnp.sum(jnp.where(rows.weights != 0, rows.shares * forward.scored.losses, 0)),
        radius=jnp.sum(jnp.where(rows.real, forward.lifted.radius, 0)),
        capped=jnp.sum(rows.real & forward.lifted.capped),
        gradient_norm=gradient_norm,
        c=jnp.asarray(model.c()),
        spread=forward.spread,
        signal=signals.max(),
    )
