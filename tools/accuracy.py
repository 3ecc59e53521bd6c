"""Errors of the streamed loss on the device at hand, against the float64 reference on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import hypdist
from hypdist.choices import Precision
from hypdist.heads import Head
from hypdist.manifolds.unit import clamp_limit
from hypdist.model.kinds import HEADS, build_head
from tools import reference
from tools.compiled import loss_and_gradients
from tools.timing import print_table

TOLERANCE: dict[Precision, float] = {"highest": 1e-4, "bfloat16x3": 1e-3, "bfloat16": 3e-2}

CLAMP = 0.1
"""Low enough that the check reaches the clamp."""

NARROW = ("fgg", "hyperboloid-busemann", "linear")
"""The heads checked below float32: one for each link, but for the clamp, whose kink rounding may cross."""


def _in_float64(function: Callable[..., Any], head: Head, x: Array) -> Any:
    inputs = jax.tree.map(np.float64, jax.device_get((head.get_weights(), x)))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*inputs))


def _logits(name: str, weights: dict[str, Array], x: Array, stretch: Array | float = 1.0) -> Array:
    limit: Any = stretch * clamp_limit(CLAMP, jnp.float32)
    return reference.logits(name, weights, x, jnp.ones(()), tangent=True, limit=limit)


def at_the_clamp(name: str, head: Head, x: Array) -> np.ndarray:
    """The rows with a product within rounding of the clamp's limit, where the link jumps."""

    def find(weights: dict[str, Array], x: Array) -> Array:
        stretches = jnp.array([1 - 1e-5, 1 + 1e-5, 1e9])
        lower, higher, free = jax.lax.map(lambda stretch: _logits(name, weights, x, stretch), stretches)
        return jnp.any((lower != free) & (higher == free), axis=1)

    return _in_float64(find, head, x)


def _expected(name: str, head: Head, x: Array, labels: np.ndarray) -> list[np.ndarray]:
    def loss(weights: dict[str, Array], x: Array) -> Array:
        return reference.cross_entropy(_logits(name, weights, x), jnp.asarray(labels), 0.1).mean()

    return jax.tree.leaves(_in_float64(jax.value_and_grad(loss, (0, 1)), head, x))


def check_backends(implementations: dict[str, str], dim: int) -> set[str]:
    """Prints the largest relative error of the loss or any gradient, and returns the backends that fail.

    `implementations` maps each backend to its caption.
    """
    rng, rows, failed = np.random.default_rng(0), [], set()
    drawn = rng.integers(-1, 1100, 300)
    for name in HEADS:
        head = build_head(name, dim, 1100, rngs=nnx.Rngs(0), clamping_factor=CLAMP)
        x = hypdist.lift(head, rng.normal(size=(300, dim)), scale=3 / dim**0.5)
        labels = np.where(at_the_clamp(name, head, x), -1, drawn)
        expected = _expected(name, head, x, labels)
        for precision, tolerance in TOLERANCE.items():
            if precision != "highest" and name not in NARROW:
                continue
            cells = []
            for implementation in implementations:
                step = loss_and_gradients(
                    label_smoothing=0.1, precision=precision, implementation=implementation
                )
                try:
                    found = jax.tree.leaves(jax.jit(step)(head, x, labels))
                    error = np.max([_relative_error(a, b) for a, b in zip(found, expected, strict=True)])
                except Exception as crash:  # A kernel that does not compile here must not hide the others.
                    print(f"{implementation}, {name}: {type(crash).__name__}: {str(crash)[:500]}")
                    error = np.inf
                cells.append(f"{error:.0e}" if error <= tolerance else f"{error:.0e} FAILS")
                failed |= set() if error <= tolerance else {implementation}
            rows.append([f"{name}, {precision}", *cells])
    print_table("Largest relative error of the loss or a gradient", ["", *implementations.values()], rows)
    return failed


def _relative_error(found: Any, expected: np.ndarray) -> float:
    return float(np.abs(np.asarray(found) - expected).max() / np.abs(expected).max())


def link_error_by_radius(dim: int) -> None:
    """Prints the error of a rival class's link, by the point's radius and its angle to the class."""
    angles, radii, rng = (1.0, 0.3, 0.1, 0.01), (1, 2, 4, 8), np.random.default_rng(0)
    axis, aside = rng.normal(size=dim), rng.normal(size=(1000, dim))
    axis /= np.linalg.norm(axis)
    aside -= np.outer(aside @ axis, axis)
    aside /= np.linalg.norm(aside, axis=1, keepdims=True)

    def errors(name: str, radius: float, angle: float) -> str:
        head = build_head(name, dim, 1, rngs=nnx.Rngs(0))
        if name == "distance":  # The class is as far out as the point.
            head.set_weights({"prototypes": np.append(np.cosh(radius), np.sinh(radius) * axis)[None]})
            exact = -2 * np.arcsinh(np.sinh(radius) * np.sin(angle / 2))
        else:
            head.set_weights({"kernel": axis[None], "log_scale": np.zeros(1), "bias": np.zeros(1)})
            exact = -np.log(np.exp(-radius) + np.sinh(radius) * (1 - np.cos(angle)))
        x = hypdist.lift(head, radius * (np.cos(angle) * axis + np.sin(angle) * aside), max_norm=None)
        found = (hypdist.top_k(head, x, 1, precision=precision)[0] for precision in TOLERANCE)
        return ", ".join(f"{np.abs(np.asarray(logits) - exact).max():.0e}" for logits in found)

    for name in ("poincare-busemann", "distance"):
        print_table(
            f"A rival's link, {name}: largest error in 1,000 points at dim {dim}; {', '.join(TOLERANCE)}",
            ["ρ", *(f"{angle} rad apart" for angle in angles)],
            ([str(radius), *(errors(name, radius, angle) for angle in angles)] for radius in radii),
        )
