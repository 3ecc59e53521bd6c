"""From a network's activations to a head's input."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError, require_positive
from hypdist.heads.base import Head
from hypdist.manifolds.vectors import as_curvature, cap_norm


def lift(
    head: Head,
    activations: ArrayLike,
    *,
    c: ArrayLike | None = None,
    scale: ArrayLike = 1.0,
    max_norm: float | None = 8.0,
) -> Array:
    """Turns activations h (..., head.dim) into the input that `head` takes, keeping their sharding.

    The result lies in the direction of h, at distance min(scale · |h|, max_norm) from the origin, in
    whichever model and input space the head uses. Beyond `max_norm` the length gets no gradient; None
    lifts that cap. A LayerNorm output has |h| = √dim, so give it a `scale` of a few times dim^−½.
    """
    require_positive(max_norm=max_norm)
    h = jnp.asarray(activations)
    if h.shape[-1:] != (head.dim,):
        raise UsageError(f"{type(head).__name__} needs activations of shape (..., {head.dim}), not {h.shape}")
    dtype = head.compute_dtype(h)
    v = h.astype(dtype) * jnp.asarray(scale, dtype)
    v = v if max_norm is None else cap_norm(v, max_norm)
    return head.from_activations(v, as_curvature(head.resolve_curvature(c), dtype))
