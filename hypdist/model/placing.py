"""Adding classes to a head, and setting their parameters (their rows) without training."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from hypdist.data.classes import Classes
from hypdist.data.features import EncoderInput, Features
from hypdist.encoders.bag.batches import Bags
from hypdist.kernels.blocks import Rows
from hypdist.manifolds.vectors import norm
from hypdist.model.class_terms import ClassTerms, table_rows
from hypdist.model.module import Model
from hypdist.sharding.layout import pad_rows, round_up
from hypdist.sharding.processes import BatchShare, to_devices
from hypdist.sharding.table import ShardedTable

_MAX_EXEMPLARS = 1024
"""The most trained classes that `place_at` averages over."""
_BATCH_SIZE = 256
"""How many classes `place_at` encodes and places at a time."""


def put_classes(table: ShardedTable, ids: np.ndarray, rows: Mapping[str, ArrayLike]) -> None:
    """Overwrites the classes `ids` with `rows`, skipping −1. The table's arrays are donated, not copied."""
    graph, state = nnx.split(table)
    nnx.update(table, _put(graph, state, ids, rows))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put(graph: nnx.GraphDef, state: nnx.State, ids: Array, rows: Rows) -> nnx.State:
    table = nnx.merge(graph, state)
    table.put(ids, rows)
    return nnx.state(table)


def place_at(
    model: Model,
    classes: Classes,
    ids: np.ndarray,
    features: Features,
    rows: np.ndarray,
    mesh: jax.sharding.Mesh,
) -> None:
    """Sets the head's parameters for the classes `ids`, in place, from one example each.

    The vector of class `ids[i]` (see `HeadSpec.vectors`) gets the direction of the encoder's output for the
    example `rows[i]` of `features`. Its length, and the class's scalars such as the bias, are the means over
    the rarest trained classes, since a class without training examples is most like those.
    """
    counts = np.ones(len(classes)) if classes.counts is None else classes.counts.copy()
    counts[ids] = 0  # The classes being placed must not count as trained.
    trained = np.flatnonzero(counts)
    rarest_first = trained[np.argsort(counts[trained], kind="stable")]
    exemplars = rarest_first[: min(_MAX_EXEMPLARS, 1 + len(trained) // 2)]

    share = BatchShare.on(mesh)
    batches = np.split(np.arange(len(ids)), range(_BATCH_SIZE, len(ids), _BATCH_SIZE))
    size = round_up(len(batches[0]), share.devices)
    features = features.for_batches([rows[batch] for batch in batches])
    for batch in batches:
        inputs = to_devices(mesh, features.read(rows[batch], size, share))
        placed = _new_class_rows(*nnx.split(model), exemplars, inputs)
        padded_ids = np.pad(ids[batch], (0, size - len(batch)), constant_values=-1)
        put_classes(model.head, padded_ids, placed)


@functools.partial(jax.jit, static_argnums=0)
def _new_class_rows(graph: nnx.GraphDef, state: nnx.State, exemplars: Array, features: EncoderInput) -> Rows:
    """New class rows that point along the encoded `features`, and otherwise resemble the `exemplars`."""
    model: Model = nnx.merge(graph, state)
    head, spec = model.head, model.spec.head
    h = model.embedded(features)
    # `classes_first` needs a number of ids that the class shards divide, so pad them and trim the result.
    padded_ids = pad_rows(exemplars, head.layout().class_shards, -1)
    exemplar_rows = {
        name: values[: len(exemplars)] for name, values in head.classes_first(padded_ids).items()
    }
    mean_length = norm(spec.vectors(head, exemplar_rows, model.c())).mean()
    placed = spec.rows_pointing_at(head, mean_length * h / norm(h), model.c())
    # Parameters that a vector does not determine are zero in `placed`. Those with one number for each class,
    # such as the bias, get the exemplars' mean instead.
    undetermined = set(exemplar_rows) - set(spec.rows_of_vectors(head, h, model.c()))
    scalars = [name for name in undetermined if exemplar_rows[name].size == len(exemplars)]
    return placed | {name: placed[name] + exemplar_rows[name].mean() for name in scalars}


def take_terms_from(table: ClassTerms, ids: np.ndarray, features: Features) -> None:
    """Gives the class `ids[i]` the terms of the example i."""
    assert isinstance(features, Bags)
    size = round_up(len(ids), table.layout().class_shards)
    rows = table_rows(features.weights, features.ids, np.zeros(size), table.width)
    put_classes(table, np.pad(ids, (0, size - len(ids)), constant_values=-1), rows)


def grown(model: Model, count: int) -> Model:
    """A model with room for `count` classes, which shares all but its classes' rows with this one."""
    model = nnx.merge(*nnx.split(model), copy=True)
    _grow(model.head, count)
    model.head.out_dim = count
    if model.class_terms is not None:
        _grow(model.class_terms, count)
        model.class_terms.factors.set_value(model.class_terms.factors[...].copy())  # It will be donated too.
    return model


def _grow(table: ShardedTable, count: int) -> None:
    padded = round_up(count, table.layout().class_shards)
    for name, dim in table.class_dims.items():
        parameter = getattr(table, name)
        old = parameter[...]
        extra = padded - old.shape[dim]
        widths = tuple((0, extra if axis == dim else 0) for axis in range(old.ndim))
        pad = jax.jit(jnp.pad, static_argnums=1, out_shardings=old.sharding)
        # `put_classes` will donate the result, so it must not share memory with `old`, even if `extra` is 0.
        parameter.set_value(pad(old, widths).copy())
    table.num_classes = count
