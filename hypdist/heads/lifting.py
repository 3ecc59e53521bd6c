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
    """Turns a network's activations into the input that a head takes.

    For activations h, the result lies in the direction of h at distance min(scale · |h|, max_norm) from the
    origin. It is in whichever model and input space the head uses, so the same network fits every head.

    Args:
        head: The head that will take the result.
        activations: Vectors of any float type, (..., head.dim).
        c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.
        scale: A factor on the activations, which may be learned. The output of a LayerNorm has
            |h| = √dim, which is far from the origin, so give it a few times 1/√dim.
        max_norm: The cap on the distance, beyond which the length gets no gradient. None removes the cap.

    Returns:
        The head's input, (..., head.in_dim), in its compute type and sharded like the activations.

    Raises:
        ValueError: If the activations have the wrong width, or c or `max_norm` is not positive.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from flax import nnx
        >>> ball = hypdist.manifolds.Poincare()
        >>> head = hypdist.heads.HypRegressionPoincarePP(ball, 2, 10, rngs=nnx.Rngs(0))
        >>> x = hypdist.lift(head, jnp.array([[0.3, 0.4], [30.0, 40.0]]), max_norm=2.0)
        >>> print(np.asarray(ball.dist_0(x, c=1.0)).round(2))
        [0.5 2. ]
    """
    require_positive(max_norm=max_norm)
    h = jnp.asarray(activations)
    if h.shape[-1:] != (head.dim,):
        raise UsageError(f"{type(head).__name__} needs activations of shape (..., {head.dim}), not {h.shape}")
    dtype = head.compute_dtype(h)
    v = h.astype(dtype) * jnp.asarray(scale, dtype)
    if max_norm is not None:
        v = cap_norm(v, max_norm)
    return head.from_activations(v, as_curvature(head.resolve_curvature(c), dtype))
