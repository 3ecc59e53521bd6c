"""The loss on made-up rows, over the mesh that is set: whether it is right, and how fast."""

from __future__ import annotations

import statistics
import time
import warnings
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hypdist.choices import Precision
from hypdist.errors import UsageError
from hypdist.heads import Head
from hypdist.kernels import products
from hypdist.kernels.selection import Implementation
from hypdist.losses import cross_entropy
from hypdist.losses.plan import Options
from hypdist.model.kinds import build_head
from hypdist.sharding.gathering import on_host
from hypdist.sharding.mesh import DATA, MODEL

HEAD, DIM = "poincare-busemann", 64
TOLERANCE: dict[Precision, float] = {"highest": 1e-4, "bfloat16x3": 1e-3, "bfloat16": 3e-2}


def _inputs(batch: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(batch, DIM)).astype(np.float32) / DIM**0.5, rng.integers(classes, size=batch)


def _streamed(**options: Unpack[Options]) -> jax.stages.Wrapped:
    def loss(head: Head, x: Array, labels: Array) -> Array:
        return cross_entropy(head, x, labels, **options).mean()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def _defined(arrays: dict[str, np.ndarray], labels: np.ndarray) -> float:
    """The mean loss in NumPy's float64, by the Busemann function of the ball: ln(|ẑ − p|² / (1 − |p|²))."""
    length = np.linalg.norm(arrays["x"], axis=1, keepdims=True)
    points, squares = np.tanh(length) / length * arrays["x"], np.tanh(length) ** 2
    ideal = arrays["kernel"] / np.linalg.norm(arrays["kernel"], axis=1, keepdims=True)
    busemann = np.log((1 - 2 * points @ ideal.T + squares) / (1 - squares))
    logits = arrays["bias"] - np.exp(arrays["log_scale"]) * busemann
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])


def agreement(mesh: Mesh, implementation: Implementation, precision: Precision) -> str:
    """Raises unless the loss and every gradient are the definition's."""
    head = build_head(HEAD, DIM, 300 * mesh.shape[MODEL] + 1, rngs=nnx.Rngs(0))
    x, labels = _inputs(130, head.num_classes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*the loss runs on XLA")
        loss, (d_head, d_x) = _streamed(implementation=implementation, precision=precision)(head, x, labels)
    if reasons := [str(one.message) for one in caught if "the loss runs on XLA" in str(one.message)]:
        return f"there is none to check: {reasons[0]}"
    arrays = {name: value.astype(np.float64) for name, value in (head.get_weights() | {"x": x}).items()}
    errors, rng = [abs(float(on_host(loss)) / _defined(arrays, labels) - 1)], np.random.default_rng(1)
    for name, gradient in (d_head.get_weights() | {"x": on_host(d_x)}).items():
        # Along a standard normal direction, the slope's error is about the length of the gradient's.
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (_defined(arrays | {name: arrays[name] + way * step}, labels) for way in (1, -1))
        errors.append(abs((up - down) / 2 - np.sum(gradient * step)) / 1e-6 / np.linalg.norm(gradient))
    finding = f"loss and gradients are within {np.max(errors):.0e} of float64's, at precision {precision}"
    if not np.max(errors) <= TOLERANCE[precision]:
        raise UsageError(finding)
    return finding


def speed(mesh: Mesh, precision: Precision) -> str:
    """As "auto" runs it, beside a dense Euclidean head that is sharded alike."""
    batch, classes = (256, 2**15) if mesh.devices.flat[0].platform == "cpu" else (4096, 2**17)
    batch, classes = batch * mesh.shape[DATA], classes * mesh.shape[MODEL]
    head, (x, labels) = build_head(HEAD, DIM, classes, rngs=nnx.Rngs(0)), _inputs(batch, classes)

    def dense(head: Head, x: Array, labels: Array) -> Array:
        logits = products.product(x, head.kernel[...], (1, 1), precision, jnp.float32)
        logits = jax.lax.with_sharding_constraint(logits, P(DATA, MODEL))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def seconds(program: jax.stages.Wrapped) -> float:
        started = time.perf_counter()
        jax.block_until_ready(program(head, x, labels))
        return time.perf_counter() - started

    programs = _streamed(precision=precision), jax.jit(jax.value_and_grad(dense, (0, 1)))
    rounds = [[*map(seconds, programs)] for _ in range(6)][1:]  # The first compiles.
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"loss and gradients take {1e3 * ours:.1f} ms, {ours / theirs:.2f} of a dense head's time, "
        f"at batch {batch:,}, {classes:,} classes and dim {DIM}"
    )
