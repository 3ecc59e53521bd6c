"""Turns a rule into an optax transformation that steps along manifolds, shard by shard."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.errors import UsageError
from hypdist.manifolds.base import Hyperbolic
from hypdist.optim.blockwise import update_in_blocks
from hypdist.optim.leaves import Leaf, describe
from hypdist.sharding.layout import Layout, axis_names, mesh_of, spec_of

Moments = tuple[Any, Any]
"""A leaf's first and second moment; None for one that the rule does not keep."""


class Rule(abc.ABC):
    by_row: ClassVar[bool] = False
    """Whether a plain leaf's second moment is one number a row, as a point's always is."""

    @abc.abstractmethod
    def kept(self) -> tuple[bool, bool]:
        """Whether it keeps a first moment, and a second."""

    @abc.abstractmethod
    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        """The direction of ascent at step `count`, from 1, given the gradient and its squared length."""


class RiemannianState(NamedTuple):
    step: Array
    mu: Any
    nu: Any
    leaves: tuple[Leaf, ...]


class Scalars(NamedTuple):
    step: Array
    rate: Array
    c: Array
    next_c: Array


def riemannian(
    rule: Rule, learning_rate: Any, weight_decay: float, use_expmap: bool
) -> optax.GradientTransformation:
    if weight_decay < 0:
        raise UsageError(f"weight_decay must not be negative, not {weight_decay}")

    def init(params: Any) -> RiemannianState:
        leaves = describe(params)
        values = jax.tree.leaves(params)
        keeps_mu, keeps_nu = rule.kept()
        squares = (
            _zero_squares(x, leaf.pooled_axes(jnp.ndim(x), rule.by_row))
            for leaf, x in zip(leaves, values, strict=True)
        )
        mu = _like(params, map(_zeros_like, values)) if keeps_mu else None
        nu = _like(params, squares) if keeps_nu else None
        return RiemannianState(jnp.zeros((), jnp.int32), mu, nu, leaves)

    def update(grads: Any, state: RiemannianState, params: Any = None) -> tuple[Any, RiemannianState]:
        leaves, count = state.leaves, optax.safe_increment(state.step)
        if params is None and (weight_decay or any(leaf.manifold for leaf in leaves)):
            raise UsageError("a Riemannian step needs the parameters: call update(grads, state, params)")
        rate = jnp.asarray(learning_rate(state.step) if callable(learning_rate) else learning_rate)
        xs = jax.tree.leaves(grads if params is None else params)
        gs = _with_points_following_curvature(leaves, xs, jax.tree.leaves(grads))
        mus, nus = (jax.tree.leaves(tree) or [None] * len(leaves) for tree in (state.mu, state.nu))
        updates: list[Any] = [None] * len(leaves)

        for i in sorted(
            range(len(leaves)), key=lambda i: not leaves[i].is_curvature
        ):  # Points need the new c.
            leaf, j = leaves[i], leaves[i].curvature_leaf
            cs = (jnp.asarray(leaf.c),) * 2 if j is None else (jnp.exp(xs[j]), jnp.exp(xs[j] + updates[j]))
            pooled = leaf.pooled_axes(jnp.ndim(xs[i]), rule.by_row)
            step = Step(rule, leaf.manifold, pooled, 0.0 if leaf.is_curvature else weight_decay, use_expmap)
            updates[i], (mus[i], nus[i]) = _on_shards(
                step, leaf, xs[i], gs[i], (mus[i], nus[i]), Scalars(count, rate, *cs)
            )

        mu, nu = (None if old is None else _like(old, new) for old, new in ((state.mu, mus), (state.nu, nus)))
        return _like(grads, updates), RiemannianState(count, mu, nu, leaves)

    return optax.GradientTransformation(init, update)


def _zeros_like(x: Array) -> Array:
    # In bfloat16 an average with a decay of 0.999 would never move.
    return jnp.zeros_like(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _zero_squares(x: Array, pooled: tuple[int, ...]) -> Array:
    return _zeros_like(jnp.max(x, pooled, keepdims=True) if pooled else x)


def _like(tree: Any, leaves: Iterable[Any]) -> Any:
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


@dataclasses.dataclass(frozen=True)
class Step:
    """The update of one leaf's rows."""

    rule: Rule
    manifold: Hyperbolic | None
    pooled: tuple[int, ...]
    weight_decay: float
    use_expmap: bool

    def __call__(self, x: Array, grad: Array, moments: Moments, scalars: Scalars) -> tuple[Array, Moments]:
        def step(x: Array, grad: Array, moments: Moments) -> tuple[Array, Moments]:
            if self.manifold is None:
                update, new = self._flat(x, grad, moments, scalars)
            else:
                update, new = self._curved(self.manifold, x, grad, moments, scalars)
            return update.astype(grad.dtype), jax.tree.map(
                lambda value, old: value.astype(old.dtype), new, moments
            )

        if self.manifold is None:  # XLA fuses this into single passes over the table.
            return step(x, grad, moments)
        return update_in_blocks(step, x, grad, moments, 2**18 if jax.default_backend() == "cpu" else 2**23)

    def _flat(self, x: Array, grad: Array, moments: Moments, scalars: Scalars) -> tuple[Array, Moments]:
        grad = grad.astype(jnp.promote_types(grad.dtype, jnp.float32))
        square = jnp.mean(grad * grad, self.pooled, keepdims=True) if self.pooled else grad * grad
        direction, moments = self.rule.direction(grad, square, moments, scalars.step)
        if self.weight_decay:
            direction += self.weight_decay * x
        return -scalars.rate.astype(grad.dtype) * direction, moments

    def _curved(
        self, manifold: Hyperbolic, stored: Array, grad: Array, moments: Moments, scalars: Scalars
    ) -> tuple[Array, Moments]:
        rate, c, next_c = (value.astype(manifold.dtype) for value in scalars[1:])
        x = manifold.proj(stored, c)
        grad = manifold.egrad2rgrad(grad, x, c)
        square = manifold.tangent_inner(grad, grad, x, c)[..., None]
        direction, (mu, nu) = self.rule.direction(grad, square, moments, scalars.step)
        if self.weight_decay:
            direction -= self.weight_decay * manifold.logmap(manifold.origin_like(x, c), x, c)
        moved = (manifold.expmap if self.use_expmap else manifold.retraction)(-rate * direction, x, c)
        rescale = jnp.sqrt(c / next_c)
        if mu is not None:
            mu = rescale * manifold.ptransp(mu, x, moved, c)
        return manifold.proj(rescale * moved, next_c) - stored, (mu, nu)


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
    sharded: Callable[..., Any] = layout.shard_map(step, (P(*spec),) * 3 + (P(),), P(*spec))
    return layout.run(sharded, x, *rest, out_spec=spec_of(x))
