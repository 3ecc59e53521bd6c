"""Checks the loss's accuracy and speed on random inputs. Call these under `jax.set_mesh(mesh)`."""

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
"""The largest relative error, of the loss or of a gradient, that `agreement` accepts at each precision."""


def _inputs(batch: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(batch, DIM)).astype(np.float32) / DIM**0.5, rng.integers(classes, size=batch)


def _loss_and_gradients(**options: Unpack[Options]) -> jax.stages.Wrapped:
    """Maps (head, x, labels) to hypdist's mean loss and its gradients for the head and for x."""

    def loss(head: Head, x: Array, labels: Array) -> Array:
        return cross_entropy(head, x, labels, **options).mean()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def _reference_loss(arrays: dict[str, np.ndarray], labels: np.ndarray) -> float:
    """The mean loss, computed from its definition in NumPy. `arrays` has the head's weights and "x".

    Each row of x is a tangent vector at the origin, which is mapped to a point p of the Poincaré ball. Each
    class is an ideal point ẑ, on the ball's boundary. Their Busemann function is ln(|ẑ − p|² / (1 − |p|²)).
    """
    length = np.linalg.norm(arrays["x"], axis=1, keepdims=True)
    points = np.tanh(length) / length * arrays["x"]
    squared_norms = np.tanh(length) ** 2  # |p|²
    ideal = arrays["kernel"] / np.linalg.norm(arrays["kernel"], axis=1, keepdims=True)
    squared_distances = 1 - 2 * points @ ideal.T + squared_norms  # |ẑ − p|², since |ẑ| = 1.
    busemann = np.log(squared_distances / (1 - squared_norms))
    logits = arrays["bias"] - np.exp(arrays["log_scale"]) * busemann
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])


def agreement(mesh: Mesh, implementation: Implementation, precision: Precision) -> str:
    """Compares a backend's loss and gradients with a float64 reference, and describes the largest error.

    It raises if that error exceeds `TOLERANCE`. If the kernel cannot run here, it only says why.
    """
    # Uneven sizes, so that padding is checked too.
    head = build_head(HEAD, DIM, 300 * mesh.shape[MODEL] + 1, rngs=nnx.Rngs(0))
    x, labels = _inputs(130, head.num_classes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*the loss runs on XLA")
        program = _loss_and_gradients(implementation=implementation, precision=precision)
        loss, (d_head, d_x) = program(head, x, labels)
    fallbacks = [str(one.message) for one in caught if "the loss runs on XLA" in str(one.message)]
    if fallbacks:  # The loss warned that it has no kernel, and used XLA instead.
        return f"there is none to check: {fallbacks[0]}"
    arrays = {name: value.astype(np.float64) for name, value in (head.get_weights() | {"x": x}).items()}
    errors = [abs(float(on_host(loss)) / _reference_loss(arrays, labels) - 1)]
    rng = np.random.default_rng(1)
    for name, gradient in (d_head.get_weights() | {"x": on_host(d_x)}).items():
        # The reference has no gradients, so compare with its central difference along a random direction.
        # If the gradient is off by a vector e, its slope along a direction v is off by e · v. For a standard
        # normal v that is about |e|, so dividing by the gradient's norm estimates its relative error.
        step = 1e-6 * rng.normal(size=gradient.shape)
        up = _reference_loss(arrays | {name: arrays[name] + step}, labels)
        down = _reference_loss(arrays | {name: arrays[name] - step}, labels)
        slope_error = abs((up - down) / 2 - np.sum(gradient * step)) / 1e-6
        errors.append(slope_error / np.linalg.norm(gradient))
    finding = f"loss and gradients are within {np.max(errors):.0e} of float64's, at precision {precision}"
    if not np.max(errors) <= TOLERANCE[precision]:  # Unlike `>`, this also catches NaN.
        raise UsageError(finding)
    return finding


def speed(mesh: Mesh, precision: Precision) -> str:
    """Times the loss and gradients on the "auto" backend, against a dense Euclidean head sharded alike."""
    batch, classes = (256, 2**15) if mesh.devices.flat[0].platform == "cpu" else (4096, 2**17)
    batch, classes = batch * mesh.shape[DATA], classes * mesh.shape[MODEL]
    head, (x, labels) = build_head(HEAD, DIM, classes, rngs=nnx.Rngs(0)), _inputs(batch, classes)

    def dense(head: Head, x: Array, labels: Array) -> Array:
        logits = products.product(x, head.kernel[...], (1, 1), precision, jnp.float32)  # x @ kernel.T
        logits = jax.lax.with_sharding_constraint(logits, P(DATA, MODEL))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def seconds(program: jax.stages.Wrapped) -> float:
        started = time.perf_counter()
        jax.block_until_ready(program(head, x, labels))
        return time.perf_counter() - started

    programs = _loss_and_gradients(precision=precision), jax.jit(jax.value_and_grad(dense, (0, 1)))
    rounds = [[seconds(program) for program in programs] for _ in range(6)]
    our_times, dense_times = zip(*rounds[1:], strict=True)  # The first round includes compiling.
    ours, theirs = statistics.median(our_times), statistics.median(dense_times)
    return (
        f"loss and gradients take {1e3 * ours:.1f} ms, {ours / theirs:.2f} of a dense head's time, "
        f"at batch {batch:,}, {classes:,} classes and dim {DIM}"
    )
