"""Stochastic rounding to bfloat16."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax


def stochastic_round(value: Array, old: Array, step: Array, stream: int) -> Array:
    """Casts `value` to the type of `old`. To bfloat16 it rounds up or down at random, without bias.

    `old` is the stored value that `value` replaces. `stream` is 0, 1 or 2, and gives a step's weights, first
    moments and second moments separate noise.

    The noise is a hash of `step`, `stream` and `old`. It does not depend on an entry's position, so an entry
    rounds the same way on any mesh, in any block and inside `touched_rows`. Entries with equal old values
    get the same noise. That biases none of them, because the noise is new at each step.
    """
    if old.dtype != jnp.bfloat16:
        return value.astype(old.dtype)
    key = _hash(step.astype(jnp.uint32) * 3 + stream)
    noise = _hash(key ^ lax.bitcast_convert_type(old, jnp.uint16).astype(jnp.uint32)) >> 16
    # A bfloat16 is the top 16 bits of a float32. Adding 16 random bits to the bottom half carries into the
    # top with a probability proportional to that half, which is then dropped.
    bits = lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32)
    bits += jnp.where(jnp.isfinite(value), noise, 0)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def _hash(x: Array) -> Array:
    """MurmurHash3's finalizer. JAX's own generator would cost several times the whole update."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
