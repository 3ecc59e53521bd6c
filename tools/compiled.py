"""What a compiled step costs besides time. It works on shapes alone, so on tables of any size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import hypdist
from hypdist.heads import Head


def temporary_bytes(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def loss_and_gradients(**options: Any) -> Callable[..., Any]:
    """Maps (head, x, labels) to the mean loss and its gradients for the head and x."""
    return jax.value_and_grad(
        lambda head, x, labels: hypdist.cross_entropy(head, x, labels, **options).mean(), (0, 1)
    )


def train_step(head: Head, state: Any, x: jax.Array, labels: jax.Array) -> Any:
    loss, (d_head, d_x) = loss_and_gradients()(head, x, labels)
    updates, state = hypdist.riemannian_adam(1e-2).update(d_head, state, head)
    return jax.tree.map(jnp.add, head, updates), state, loss, d_x


def compile_abstract(function: Callable[..., Any], build: Callable[[], Head], batch: int) -> Any:
    """`function(head, x, labels)`, compiled under the current mesh without allocating the head."""
    head = jax.eval_shape(build)
    x, labels = (
        jax.ShapeDtypeStruct((batch, head.in_dim), jnp.float32),
        jax.ShapeDtypeStruct((batch,), jnp.int32),
    )
    if function is train_step:
        state = jax.eval_shape(hypdist.riemannian_adam(1e-2).init, head)
        return jax.jit(function, donate_argnums=(0, 1)).lower(head, state, x, labels).compile()
    return jax.jit(function).lower(head, x, labels).compile()
