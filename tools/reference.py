"""Dense logits from the geometric definitions, sharing no code with hypdist. Call them in float64.

Each function takes one input and one class, as the head's paper states it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

Row = Mapping[str, Array]
Clamp = Callable[[Array], Array]
length = jnp.linalg.norm


def minkowski(u: Array, v: Array) -> Array:
    return u[1:] @ v[1:] - u[0] * v[0]


def mobius_add(x: Array, y: Array, c: Array) -> Array:
    xy, xx, yy = x @ y, x @ x, y @ y
    return ((1 + 2 * c * xy + c * yy) * x + (1 - c * xx) * y) / (1 + 2 * c * xy + c**2 * xx * yy)


def ball_exp0(v: Array, c: Array) -> Array:
    return jnp.tanh(jnp.sqrt(c) * length(v)) * v / (jnp.sqrt(c) * length(v))


def velocity_exp0(v: Array, c: Array) -> Array:
    return jnp.sinh(jnp.sqrt(c) * length(v)) * v / (jnp.sqrt(c) * length(v))


def on_hyperboloid(space: Array, c: Array) -> Array:
    return jnp.append(jnp.sqrt(1 / c + space @ space), space)


def hyperboloid_exp0(v: Array, c: Array) -> Array:
    return on_hyperboloid(velocity_exp0(v[1:], c), c)


def ball_hyperplane(x: Array, p: Array, z: Array, c: Array, clamp: Clamp) -> Array:
    """λ_p |a| · signed distance to the hyperplane through p, whose normal a is z transported to p."""
    s, a, u = jnp.sqrt(c), (1 - c * p @ p) * z, mobius_add(-p, x, c)
    distance = jnp.arcsinh(clamp(2 * s * (u @ a) / ((1 - c * u @ u) * length(a)))) / s
    return 2 / (1 - c * p @ p) * length(a) * distance


def ganea(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    return ball_hyperplane(x, row["bias"], row["kernel"], c, clamp)


def poincare_pp(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    z = row["kernel"]
    return ball_hyperplane(x, ball_exp0(row["bias"] * z / length(z), c), z, c, clamp)


def lorentz(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    """|w| · signed distance to the hyperplane through p = exp(r ẑ), whose normal w is z transported to p."""
    s, z = jnp.sqrt(c), jnp.append(0, row["kernel"])
    origin, p = on_hyperboloid(0 * z[1:], c), hyperboloid_exp0(row["bias"] * z / length(z), c)
    w = z + minkowski(p, z) / (1 / c - minkowski(origin, p)) * (origin + p)
    size = jnp.sqrt(minkowski(w, w))
    return size * jnp.arcsinh(clamp(s * minkowski(x, w) / size)) / s


def velocity(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    return lorentz(on_hyperboloid(x, c), row, c, clamp)


def fgg(x: Array, row: Row, c: Array, clamp: Clamp, eps: float = 1e-7) -> Array:
    s, z = jnp.sqrt(c), row["kernel"]
    n = jnp.sqrt(z @ z + eps)
    t = -s * row["bias"] * (z @ z) / n**3
    return jnp.arcsinh(s * minkowski(x, jnp.append(n * jnp.sinh(t), jnp.cosh(t) * z))) / s


def ball_busemann(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    s, ideal = jnp.sqrt(c), row["kernel"] / length(row["kernel"])
    return row["bias"] - jnp.exp(row["log_scale"]) * jnp.log(length(ideal - s * x) ** 2 / (1 - c * x @ x)) / s


def lorentz_busemann(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    s, light_ray = jnp.sqrt(c), jnp.append(1, row["kernel"] / length(row["kernel"]))
    return row["bias"] - jnp.exp(row["log_scale"]) * jnp.log(-s * minkowski(x, light_ray)) / s


def distance(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    x, p = on_hyperboloid(x[1:], c), on_hyperboloid(row["prototypes"][1:], c)
    return -jnp.arccosh(-c * minkowski(x, p)) / jnp.sqrt(c)


def linear(x: Array, row: Row, c: Array, clamp: Clamp) -> Array:
    return x @ row["kernel"] + row["bias"]


def cosine(x: Array, row: Row, c: Array, clamp: Clamp, scale: float = 16.0) -> Array:
    return scale * (x @ row["kernel"]) / (length(x) * length(row["kernel"]))


DEFINITIONS: dict[
    str, tuple[Callable[[Array, Row, Array, Clamp], Array], Callable[[Array, Array], Array] | None]
] = {
    "poincare": (ganea, ball_exp0),
    "poincare-pp": (poincare_pp, ball_exp0),
    "hyperboloid": (lorentz, hyperboloid_exp0),
    "pv": (velocity, velocity_exp0),
    "fgg": (fgg, None),
    "poincare-busemann": (ball_busemann, ball_exp0),
    "hyperboloid-busemann": (lorentz_busemann, hyperboloid_exp0),
    "distance": (distance, hyperboloid_exp0),
    "linear": (linear, None),
    "cosine": (cosine, None),
}
"""Each head's logit, and the map from its tangent input if it takes any."""


def logits(
    name: str,
    weights: Row,
    x: Array,
    c: Array,
    *,
    tangent: bool,
    limit: float | None = None,
    beta: float = 50.0,
) -> Array:
    """(batch, classes), for unpadded `weights`. `limit` and `beta` are the smooth clamp's m and β."""
    logit, exp0 = DEFINITIONS[name]

    def clamp(a: Array) -> Array:
        if limit is None:
            return a
        return jnp.where(
            abs(a) <= limit, a, jnp.sign(a) * (limit - jax.nn.softplus(beta * (limit - abs(a))) / beta)
        )

    rows = {**weights, "kernel": weights["kernel"].T} if name == "fgg" else weights
    points = jax.vmap(exp0, (0, None))(x, c) if tangent and exp0 else x
    return jax.vmap(lambda point: jax.vmap(lambda row: logit(point, row, c, clamp))(rows))(points)


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """Each row's loss; 0 where the label is −1."""
    target = (1 - smoothing) * jax.nn.one_hot(
        labels, logits.shape[-1], dtype=logits.dtype
    ) + smoothing / logits.shape[-1]
    return jnp.where(labels >= 0, -jnp.sum(target * jax.nn.log_softmax(logits), axis=-1), 0)
