"""Running any module on less memory: in bfloat16, recomputed, or in parts."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hypdist.choices import Activations
from hypdist.data.features import Encoded, EncoderInput, RowCount
from hypdist.sharding.layout import Tree
from hypdist.sharding.weights import shard_rows


class Padded(NamedTuple):
    """Features, of which `run` gives the module only the first `rows`."""

    features: EncoderInput
    rows: RowCount


def hide_padding(module: nnx.Module, features: EncoderInput, rows: RowCount | None) -> EncoderInput:
    """Wraps the features in `Padded`, if the module has state that may be statistics of its batches.

    A batch is padded to a multiple of the devices. If such a module saw those rows, its statistics would
    depend on the mesh.
    """
    if rows is None or isinstance(features, Encoded):
        return features
    variables = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable))
    return (
        features
        if all(isinstance(one, (nnx.Param, nnx.RngState)) for one in variables)
        else Padded(features, rows)
    )


def run(module: nnx.Module, features: EncoderInput, dtype: Activations, remat: bool, parts: int) -> Array:
    """`module(features)`, computed in `dtype`, on the batch's rows in `parts` pieces, one after another.

    The stored parameters stay in float32. With `remat` or several parts, the backward pass recomputes the
    activations. The module's statistics and random streams advance once for each part.
    """
    if isinstance(features, Padded):
        size, count = len(jax.tree.leaves(features)[0]), features.rows.count
        h = run(module, jax.tree.map(lambda x: x[:count], features.features), dtype, remat, parts)
        # The padding rows get copies of the real rows' outputs.
        return h if count == size else shard_rows(h[jnp.arange(size) % count])
    if (dtype, remat, parts) == ("float32", False, 1):
        return module(features)
    graph, state = nnx.split(module)
    parameters, rest = nnx.split_state(state, nnx.Param, ...)

    def narrowed(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)

    def once(rest: nnx.State, features: EncoderInput) -> tuple[nnx.State, Array]:
        copy = nnx.merge(graph, narrowed(parameters), rest, copy=True)
        h = copy(narrowed(jax.tree.map(shard_rows, features)))
        return nnx.state(copy, nnx.Not(nnx.Param)), h.astype(jnp.float32)

    if parts == 1:
        rest, h = (jax.checkpoint(once) if remat else once)(rest, features)
    else:
        size = len(jax.tree.leaves(features)[0])
        padded_size = size + -size % parts  # The next multiple of `parts`. The extra rows repeat the first.
        rows = jnp.arange(padded_size).reshape(parts, -1) % size
        rest, h = jax.lax.scan(jax.checkpoint(once), rest, jax.tree.map(lambda x: x[rows], features))
        h = h.reshape(-1, *h.shape[2:])[:size]
    nnx.update(module, rest)
    return h
