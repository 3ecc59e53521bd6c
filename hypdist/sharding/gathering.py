"""Moving a sharded array to and from the host, without any device ever holding the whole of it."""

from __future__ import annotations

import operator

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

_PIECE_WORDS = 2**24
"""The most 32-bit words that one broadcast sends."""


def from_host(array: np.ndarray, sharding: jax.sharding.Sharding) -> Array:
    """Shards a host array, giving each device only its own part. Every process must have the whole array."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def on_host(array: Array, keep: bool = True) -> np.ndarray:
    """Gathers a sharded array into a NumPy array.

    If it spans processes, all of them must call this. Those that pass `keep=False` only send their shards,
    and get an empty array.
    """
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    whole = np.empty(array.shape if keep else (0,) * array.ndim, array.dtype)
    here = {shard.device: shard.data for shard in array.addressable_shards}
    places = array.sharding.devices_indices_map(array.shape)
    # One sender for each distinct shard, keyed by the text of its slices. Sorting makes all processes agree.
    senders = {repr(places[device]): device for device in sorted(places, key=operator.attrgetter("id"))}
    shape = array.sharding.shard_shape(array.shape)
    for device in senders.values():
        shard = np.asarray(here[device]) if device in here else np.zeros(shape, array.dtype)
        shard = _broadcast(shard, device in here)
        if keep:
            whole[places[device]] = shard
    return whole


def _broadcast(shard: np.ndarray, is_source: bool) -> np.ndarray:
    """Sends a shard from one process to all.

    To bound device memory, it goes in pieces of at most about a quarter of the shard. They are sent as
    integer bits, since a broadcast is a sum and would turn −0 into 0.
    """
    content = shard.reshape(-1).view(np.uint8)
    words = len(content) // 4
    piece_words = min(_PIECE_WORDS, words // 4 + 1)
    padded = np.pad(content, (0, -len(content) % (4 * piece_words)))
    pieces = padded.view(np.uint32).reshape(-1, piece_words)
    with jax.set_mesh(None):
        for piece in pieces:
            piece[:] = multihost_utils.broadcast_one_to_all(piece, is_source)
    return pieces.reshape(-1).view(np.uint8)[: len(content)].view(shard.dtype).reshape(shard.shape)
