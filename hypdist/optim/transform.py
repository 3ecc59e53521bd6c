"""Turns a `Rule`, such as Adam, into an optax transformation that steps along manifolds, shard by shard."""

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
    """The step count, the first and second moments (None where not kept), and each leaf's description."""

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
    """Makes the optax transformation that steps in the directions that `rule` gives."""
    if weight_decay < 0:
        raise UsageError(f"weight_decay must not be negative, not {weight_decay}")
    method = Riemannian(rule, learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)
    return optax.GradientTransformation(method.init, method)


@dataclasses.dataclass(frozen=True, eq=False)
class Riemannian:
    """The transformation's `update` function. It is an object so that `InPlace` can read its settings."""

    rule: Rule
    learning_rate: optax.ScalarOrSchedule
    weight_decay: float
    use_expmap: bool
    stochastic_rounding: bool
    mask: Mask

    def init(self, params: optax.Params) -> RiemannianState:
        leaves = describe(params, self.mask)
        values = jax.tree.leaves(params)
        keeps_mu, keeps_nu = self.rule.keeps_moments()
        second_moments = (
            self._zeros(x, leaf.pooled_axes(jnp.ndim(x), self.rule.by_row))
            for leaf, x in zip(leaves, values, strict=True)
        )
        mu = _like(params, map(self._zeros, values)) if keeps_mu else None
        nu = _like(params, second_moments) if keeps_nu else None
        return RiemannianState(jnp.zeros((), jnp.int32), mu, nu, leaves)

    def _zeros(self, x: Array, pooled: tuple[int, ...] = ()) -> Array:
        """The initial moment of x, with length 1 along the `pooled` axes."""
        # A moment is kept in bfloat16 only with stochastic rounding: rounded to the nearest, an average with
        # a decay of 0.999 would never move. A pooled moment is small, so it stays in float32.
        in_bfloat16 = self.stochastic_rounding and not pooled and jnp.result_type(x) == jnp.bfloat16
        dtype = jnp.bfloat16 if in_bfloat16 else jnp.promote_types(jnp.result_type(x), jnp.float32)
        template = jnp.max(x, pooled, keepdims=True) if pooled else x  # Only for its shape and sharding.
        return jnp.zeros_like(template, dtype)

    def schedule(self, steps_taken: Array) -> tuple[Array, Array]:
        """The number of the next step, from 1, and its learning rate."""
        learning_rate = self.learning_rate
        if callable(learning_rate):
            learning_rate = learning_rate(steps_taken)
        return optax.safe_increment(steps_taken), jnp.asarray(learning_rate)

    def step_for(self, leaf: Leaf, ndim: int) -> Step:
        """The `Step` that updates this leaf, an array with `ndim` axes."""
        decay = self.weight_decay if leaf.decays and not leaf.is_curvature else 0.0
        return Step(
            self.rule,
            leaf.manifold,
            leaf.pooled_axes(ndim, self.rule.by_row),
            decay,
            self.use_expmap,
            self.stochastic_rounding,
            leaf.learning_rate_factor,
        )

    def __call__(
        self, grads: optax.Updates, state: RiemannianState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, RiemannianState]:
        leaves = state.leaves
        count, learning_rate = self.schedule(state.step)
        needs_params = self.weight_decay or self.stochastic_rounding or any(leaf.manifold for leaf in leaves)
        if params is None and needs_params:
            raise UsageError("a Riemannian step needs the parameters: call update(grads, state, params)")
        # Without parameters the gradients stand in for them, to supply shapes, types and shardings.
        values = jax.tree.leaves(grads if params is None else params)
        gradients = _correct_curvature_gradients(leaves, values, jax.tree.leaves(grads))
        mus = jax.tree.leaves(state.mu) or [None] * len(leaves)
        nus = jax.tree.leaves(state.nu) or [None] * len(leaves)
        updates: list[Any] = [None] * len(leaves)

        # Curvatures first, as their points need the new c.
        for i in sorted(range(len(leaves)), key=lambda i: not leaves[i].is_curvature):
            leaf = leaves[i]
            if leaf.curvature_leaf is None:
                c = next_c = jnp.asarray(leaf.c)
            else:
                log_c = values[leaf.curvature_leaf]
                c = jnp.exp(log_c)
                next_c = jnp.exp(log_c + updates[leaf.curvature_leaf])
            step = self.step_for(leaf, jnp.ndim(values[i]))
            scalars = Scalars(count, learning_rate, c, next_c)
            updates[i], moments = _on_shards(step, leaf, values[i], gradients[i], (mus[i], nus[i]), scalars)
            mus[i], nus[i] = moments

        mu = None if state.mu is None else _like(state.mu, mus)
        nu = None if state.nu is None else _like(state.nu, nus)
        return _like(grads, updates), RiemannianState(count, mu, nu, leaves)


def _like(tree: Tree, leaves: Iterable[Array]) -> Tree:
    """Builds a pytree with the structure of `tree` from these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _correct_curvature_gradients(
    leaves: tuple[Leaf, ...], values: list[Array], gradients: list[Array]
) -> list[Array]:
    """Returns the gradients, with each learned curvature's corrected for the points that move with it.

    When c changes, the optimizer rescales each point x to keep √c · x fixed, so ∂x/∂(ln c) = −x/2. Autodiff
    does not see that rescaling. By the chain rule it adds −Σ⟨x, ∂L/∂x⟩/2 to the gradient of ln c.
    """
    gradients = list(gradients)
    for leaf, x, grad in zip(leaves, values, gradients, strict=True):
        index = leaf.curvature_leaf
        if index is not None:
            gradients[index] = gradients[index] - (jnp.sum(x * grad) / 2).astype(gradients[index].dtype)
    return gradients


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _on_shards(step: Step, leaf: Leaf, x: Array, *rest: Any) -> tuple[Array, Moments]:
    """Runs `step(x, *rest)` under `shard_map`, each device on its own part of x.

    `rest` is the gradient and the moments, which are split like x, and the `Scalars`.
    """
    mesh = mesh_of(x)
    # The type of x shows its sharding only on Explicit mesh axes. Otherwise use what `init` recorded.
    spec = spec_of(x) if any(spec_of(x)) else leaf.spec
    # Entries that share a second moment must be on one device.
    spec = tuple(None if dim in step.pooled else axes for dim, axes in enumerate(spec))
    names = {name for axes in spec for name in axis_names(axes)}
    free_axes = set(mesh.axis_names) - set(mesh.manual_axes)
    # x is not split, or it is split along an axis that this mesh lacks or an enclosing `shard_map` has taken.
    if not names or not names <= free_axes:
        return step(x, *rest)
    layout = Layout(mesh, class_axes=(), batch_axes=())  # Only its mesh is used.
    like_x = P(*spec)
    sharded = layout.shard_map(step, in_specs=(like_x, like_x, like_x, P()), out_specs=like_x)
    return layout.run(sharded, x, *rest, out_spec=spec_of(x))
