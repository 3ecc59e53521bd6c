"""Stochastic rounding to bfloat16."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax


def stochastic_round(value: Array, old: Array, step: Array, stream: int) -> Array:
    """Casts `value` to the type of `old`. To bfloat16 it rounds up or down at random, without bias.

    The noise is a hash of the step, the stream and the value that is replaced. An entry's position does not
    enter, so it is the same on any mesh, in any block and among any touched rows. Entries that are equal
    share their noise, which biases none of them, as it is new at each step.
    """
    if old.dtype != jnp.bfloat16:
        return value.astype(old.dtype)
    key = _hash(step.astype(jnp.uint32) * 3 + stream)
    noise = _hash(key ^ lax.bitcast_convert_type(old, jnp.uint16).astype(jnp.uint32)) >> 16
    bits = lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32)
    bits += jnp.where(jnp.isfinite(value), noise, 0)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def _hash(x: Array) -> Array:
    """MurmurHash3's finalizer. JAX's own generator would cost several times the whole update."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
