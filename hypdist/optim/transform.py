"""Turns a rule into an optax transformation that steps along manifolds, shard by shard."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.errors import UsageError
from hypdist.optim.leaves import Leaf, Mask, describe
from hypdist.optim.step import Moments, Rule, Scalars, Step
from hypdist.sharding.layout import Layout, Tree, axis_names, mesh_of, spec_of


class RiemannianState(NamedTuple):
    step: Array
    mu: optax.Updates | None
    nu: optax.Updates | None
    leaves: tuple[Leaf, ...]


def riemannian(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float,
    use_expmap: bool,
    stochastic_rounding: bool,
    mask: Mask,
) -> optax.GradientTransformation:
    if weight_decay < 0:
        raise UsageError(f"weight_decay must not be negative, not {weight_decay}")
    method = Riemannian(rule, learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)
    return optax.GradientTransformation(method.init, method)


@dataclasses.dataclass(frozen=True, eq=False)
class Riemannian:
    """A transformation's `update`. It is an object so that steps made in place can find its settings."""

    rule: Rule
    learning_rate: optax.ScalarOrSchedule
    weight_decay: float
    use_expmap: bool
    stochastic: bool
    mask: Mask

    def init(self, params: optax.Params) -> RiemannianState:
        leaves = describe(params, self.mask)
        values = jax.tree.leaves(params)
        keeps_mu, keeps_nu = self.rule.kept()
        squares = (
            self._zeros(x, leaf.pooled_axes(jnp.ndim(x), self.rule.by_row))
            for leaf, x in zip(leaves, values, strict=True)
        )
        mu = _like(params, map(self._zeros, values)) if keeps_mu else None
        nu = _like(params, squares) if keeps_nu else None
        return RiemannianState(jnp.zeros((), jnp.int32), mu, nu, leaves)

    def _zeros(self, x: Array, pooled: tuple[int, ...] = ()) -> Array:
        # Rounded to the nearest bfloat16, an average with a decay of 0.999 would never move.
        narrow = self.stochastic and not pooled and jnp.result_type(x) == jnp.bfloat16
        dtype = jnp.bfloat16 if narrow else jnp.promote_types(jnp.result_type(x), jnp.float32)
        return jnp.zeros_like(jnp.max(x, pooled, keepdims=True) if pooled else x, dtype)

    def clock(self, steps_taken: Array) -> tuple[Array, Array]:
        """The number of the next step, from 1, and its rate."""
        rate = self.learning_rate(steps_taken) if callable(self.learning_rate) else self.learning_rate
        return optax.safe_increment(steps_taken), jnp.asarray(rate)

    def step(self, leaf: Leaf, ndim: int) -> Step:
        decay = self.weight_decay if leaf.decays and not leaf.is_curvature else 0.0
        return Step(
            self.rule,
            leaf.manifold,
            leaf.pooled_axes(ndim, self.rule.by_row),
            decay,
            self.use_expmap,
            self.stochastic,
            leaf.rate_factor,
        )

    def __call__(
        self, grads: optax.Updates, state: RiemannianState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, RiemannianState]:
        leaves, (count, rate) = state.leaves, self.clock(state.step)
        if params is None and (self.weight_decay or any(leaf.manifold for leaf in leaves)):
            raise UsageError("a Riemannian step needs the parameters: call update(grads, state, params)")
        xs = jax.tree.leaves(grads if params is None else params)
        gs = _with_points_following_curvature(leaves, xs, jax.tree.leaves(grads))
        mus, nus = (jax.tree.leaves(tree) or [None] * len(leaves) for tree in (state.mu, state.nu))
        updates: list[Any] = [None] * len(leaves)

        # Curvatures first, as their points need the new c.
        for i in sorted(range(len(leaves)), key=lambda i: not leaves[i].is_curvature):
            leaf, j = leaves[i], leaves[i].curvature_leaf
            cs = (jnp.asarray(leaf.c),) * 2 if j is None else (jnp.exp(xs[j]), jnp.exp(xs[j] + updates[j]))
            updates[i], (mus[i], nus[i]) = _on_shards(
                self.step(leaf, jnp.ndim(xs[i])),
                leaf,
                xs[i],
                gs[i],
                (mus[i], nus[i]),
                Scalars(count, rate, *cs),
            )

        mu, nu = (None if old is None else _like(old, new) for old, new in ((state.mu, mus), (state.nu, nus)))
        return _like(grads, updates), RiemannianState(count, mu, nu, leaves)


def _like(tree: Tree, leaves: Iterable[Array]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _with_points_following_curvature(
    leaves: tuple[Leaf, ...], xs: list[Array], gs: list[Array]
) -> list[Array]:
    """Points scale as c^−½ when c moves, which adds −Σ⟨x, ∂L/∂x⟩/2 to the gradient of ln c."""
    gs = list(gs)
    for leaf, x, g in zip(leaves, xs, gs, strict=True):
        if (j := leaf.curvature_leaf) is not None:
            gs[j] = gs[j] - (jnp.sum(x * g) / 2).astype(gs[j].dtype)
    return gs


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _on_shards(step: Step, leaf: Leaf, x: Array, *rest: Any) -> tuple[Array, Moments]:
    """Runs `step` under `shard_map`, each device on its own part of x. An unsharded x needs none."""
    mesh = mesh_of(x)
    spec = spec_of(x) if any(spec_of(x)) else leaf.spec
    spec = tuple(None if dim in step.pooled else axes for dim, axes in enumerate(spec))  # Whole rows.
    names = {name for axes in spec for name in axis_names(axes)}
    if not names or not names <= set(mesh.axis_names) - set(mesh.manual_axes):
        return step(x, *rest)
    layout = Layout(mesh, (), ())
    sharded = layout.shard_map(step, (P(*spec),) * 3 + (P(),), P(*spec))
    return layout.run(sharded, x, *rest, out_spec=spec_of(x))
