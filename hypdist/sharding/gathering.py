"""Moving a sharded array to and from the host, without any device ever holding the whole of it."""

from __future__ import annotations

import operator

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

_WORD_BYTES = 4
_PIECE_WORDS = 2**24
"""The most 32-bit words that one broadcast sends."""


def from_host(array: np.ndarray, sharding: jax.sharding.Sharding) -> Array:
    """Shards a host array, giving each device only its own part. Every process must have the whole array."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def on_host(array: Array, keep: bool = True) -> np.ndarray:
    """Gathers a sharded array into a NumPy array.

    If it is split between processes, all of them must call this. Those that pass `keep=False` then only send
    their shards, and get an empty array. Otherwise `keep` has no effect.
    """
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    whole = np.empty(array.shape if keep else (0,) * array.ndim, array.dtype)
    local_shards = {shard.device: shard.data for shard in array.addressable_shards}
    slices = array.sharding.devices_indices_map(array.shape)
    # Of the devices that hold the same shard, only the last sends it. Sorting makes all processes agree on
    # which that is. The key is a string because slices are not hashable before Python 3.12.
    devices = sorted(slices, key=operator.attrgetter("id"))
    senders = {repr(slices[device]): device for device in devices}
    shape = array.sharding.shard_shape(array.shape)
    for device in senders.values():
        is_source = device in local_shards
        shard = np.asarray(local_shards[device]) if is_source else np.zeros(shape, array.dtype)
        shard = _broadcast(shard, is_source)
        if keep:
            whole[slices[device]] = shard
    return whole


def _broadcast(shard: np.ndarray, is_source: bool) -> np.ndarray:
    """Sends a shard from one process to all.

    To bound device memory, it goes in pieces of at most about a quarter of the shard. They are sent as
    integer bits, since a broadcast is a sum and would turn −0 into 0.
    """
    shard_bytes = shard.reshape(-1).view(np.uint8)
    words = len(shard_bytes) // _WORD_BYTES
    piece_words = min(_PIECE_WORDS, words // 4 + 1)
    piece_bytes = _WORD_BYTES * piece_words
    padded = np.pad(shard_bytes, (0, -len(shard_bytes) % piece_bytes))  # To a whole number of pieces.
    pieces = padded.view(np.uint32).reshape(-1, piece_words)
    with jax.set_mesh(None):
        for piece in pieces:
            piece[:] = multihost_utils.broadcast_one_to_all(piece, is_source)
    received = pieces.reshape(-1).view(np.uint8)[: len(shard_bytes)]
    return received.view(shard.dtype).reshape(shard.shape)
