"""The programs that the benchmark times."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import hypdist
from hypdist.choices import Precision
from hypdist.heads import DistanceHead, Head
from hypdist.kernels import products
from hypdist.manifolds import Poincare
from hypdist.model.kinds import build_head
from tools.compiled import loss_and_gradients
from tools.timing import Contender

DISTANCE = 4.0
"""About how far from the origin the inputs lie. No contender's work depends on it but top-k's."""


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    classes: int
    dim: int
    precision: Precision

    def __str__(self) -> str:
        kind = "float32" if self.precision == "highest" else f"{self.precision} products"
        return f"batch {self.batch:,}, {self.classes:,} classes, dim {self.dim}, {kind}"

    @functools.cached_property
    def activations(self) -> Array:
        return DISTANCE / self.dim**0.5 * jax.random.normal(jax.random.key(0), (self.batch, self.dim))

    @functools.cached_property
    def labels(self) -> Array:
        return jax.random.randint(jax.random.key(1), (self.batch,), 0, self.classes)

    def head(self, name: str, clamp: bool = False) -> Head:
        return build_head(
            name, self.dim, self.classes, rngs=nnx.Rngs(2), clamping_factor=1.0 if clamp else None
        )

    def _product(self, left: Array, right: Array) -> Array:
        if (
            self.precision == "bfloat16"
        ):  # The logits are bfloat16 too, as is usual, which halves their bytes.
            return left.astype(jnp.bfloat16) @ right.astype(jnp.bfloat16)
        return products.product(left, right, (1, 0), self.precision, jnp.float32)

    def _dense_logits(self, table: dict[str, Array], x: Array) -> Array:
        return self._product(x, table["kernel"].T).astype(jnp.float32) + table["bias"]

    def dense_loss(self) -> Callable[..., Any]:
        """x @ W.T + b, with optax's cross-entropy, and its gradients."""

        def loss(table: dict[str, Array], x: Array, labels: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(
                self._dense_logits(table, x), labels
            ).mean()

        return jax.value_and_grad(loss, (0, 1))

    def dense(self) -> Contender:
        return Contender(self.dense_loss(), (self.head("linear").table(), self.activations, self.labels))

    def bare_products(self) -> Contender:
        """The three matrix products of a dense head's forward and backward pass, with nothing between."""

        def three(w: Array, x: Array) -> tuple[Array, Array]:
            logits = self._product(x, w.T)
            return self._product(logits, w), self._product(logits.T, x)

        return Contender(three, (self.head("linear").kernel[...], self.activations))

    def streamed(self, head: Head, **options: Any) -> Contender:
        function = loss_and_gradients(precision=self.precision, **options)
        return Contender(function, (head, hypdist.lift(head, self.activations), self.labels))

    def hyperbolix(self, name: str) -> dict[str, Contender]:
        """hyperbolix's own version of a head, with optax's cross-entropy; nothing if it is not installed."""
        if importlib.util.find_spec("hyperbolix") is None:
            return {}
        import hyperbolix

        ours: Any = self.head(name)
        manifold = getattr(hyperbolix.manifolds, type(ours.manifold).__name__)()
        cls = getattr(hyperbolix.nn_layers, type(ours).__name__)
        head = cls(manifold, ours.in_dim, self.classes, rngs=nnx.Rngs(2), input_space="tangent")

        def loss(head: Any, x: Array, labels: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(head(x, 1.0), labels).mean()

        args = (head, hypdist.lift(ours, self.activations), self.labels)
        return {f"hyperbolix {name}": Contender(jax.value_and_grad(loss, (0, 1)), args)}

    def dense_top_k(self, k: int) -> Contender:
        args = (self.head("linear").table(), self.activations)
        return Contender(lambda table, x: jax.lax.top_k(self._dense_logits(table, x), k), args)

    def top_k(self, head: Head, k: int, **options: Any) -> Contender:
        args = (head, hypdist.lift(head, self.activations))
        return Contender(lambda head, x: hypdist.top_k(head, x, k, precision=self.precision, **options), args)

    def label_ranks(self, head: Head, **options: Any) -> Contender:
        ranks = functools.partial(hypdist.label_ranks, precision=self.precision, **options)
        return Contender(ranks, (head, hypdist.lift(head, self.activations), self.labels))

    def update(self, head: Callable[[], Head], tx: optax.GradientTransformation, spend: bool) -> Contender:
        """One optimizer step on a head's table, in place. With `spend`, it may overwrite the gradient."""

        def step(head: Head, state: Any, grads: Head) -> tuple[Any, ...]:
            updates, state = tx.update(grads, state, head)
            return (optax.apply_updates(head, updates), state, updates)[: 2 + spend]

        weights = head()
        return Contender(step, (weights, tx.init(weights), head()), carried=2 + spend)

    def ball(self) -> Head:
        """A table that is all points of the ball."""
        return DistanceHead(Poincare(), self.dim, self.classes, rngs=nnx.Rngs(2))

    def whole_step(self, loss: Contender, tx: optax.GradientTransformation) -> Contender:
        """A loss's gradients, and then the update."""

        def step(weights: Any, state: Any, *inputs: Array) -> tuple[Any, ...]:
            value, (grads, d_x) = loss.function(weights, *inputs)
            updates, state = tx.update(grads, state, weights)
            return optax.apply_updates(weights, updates), state, value, d_x

        return Contender(step, (loss.args[0], tx.init(loss.args[0]), *loss.args[1:]), carried=2)

    def fused_step(self, name: str, loss: Literal["softmax", "binary"] = "softmax") -> Contender:
        """The input is a parameter, so that its gradient is made as in `whole_step`."""
        head = self.head(name)
        model: Any = nnx.Dict(head=head, x=nnx.Param(hypdist.lift(head, self.activations)))
        graph, state = nnx.split((model, nnx.Optimizer(model, hypdist.riemannian_adam(1e-3), wrt=nnx.Param)))

        def step(state: nnx.State, labels: Array) -> tuple[nnx.State, Array]:
            model, optimizer = both = nnx.merge(graph, state)
            losses = hypdist.fused_step(
                model,
                optimizer,
                model.head,
                lambda model: model.x[...],
                labels,
                loss=loss,
                precision=self.precision,
            )
            return nnx.state(both), losses

        return Contender(step, (state, self.labels), carried=1)
