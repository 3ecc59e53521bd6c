"""Giving classes their rows without training them."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.classes import Classes
from hypdist.data.features import EncoderInput, Features
from hypdist.heads.base import Head
from hypdist.kernels.blocks import Rows
from hypdist.manifolds.vectors import norm
from hypdist.model.module import Model
from hypdist.sharding.layout import pad_rows, round_up
from hypdist.sharding.processes import BatchShare, to_devices

_EXEMPLARS, _BLOCK = 1024, 256


def put_classes(head: Head, ids: np.ndarray, rows: Rows) -> None:
    """In the head's own memory."""
    graph, state = nnx.split(head)
    nnx.update(head, _put(graph, state, ids, rows))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put(graph: nnx.GraphDef, state: nnx.State, ids: Array, rows: Rows) -> nnx.State:
    (head := nnx.merge(graph, state)).put(ids, rows)
    return nnx.state(head)


def place_at(
    model: Model,
    classes: Classes,
    ids: np.ndarray,
    features: Features,
    rows: np.ndarray,
    mesh: jax.sharding.Mesh,
) -> None:
    """Points each class of `ids` where the encoder sends that row of `features`.

    Its row's length and its scalars are the means of the rarest trained classes, which it is most like.
    """
    counts = np.ones(len(classes)) if classes.counts is None else classes.counts.copy()
    counts[ids] = 0
    trained = np.flatnonzero(counts)
    rarest = trained[np.argsort(counts[trained], kind="stable")[: min(_EXEMPLARS, 1 + len(trained) // 2)]]
    share, parts = BatchShare.on(mesh), np.split(np.arange(len(ids)), range(_BLOCK, len(ids), _BLOCK))
    size, features = (
        round_up(len(parts[0]), share.devices),
        features.for_batches([rows[part] for part in parts]),
    )
    for part in parts:
        placed = _like(*nnx.split(model), rarest, to_devices(mesh, features.read(rows[part], size, share)))
        put_classes(model.head, np.pad(ids[part], (0, size - len(part)), constant_values=-1), placed)


@functools.partial(jax.jit, static_argnums=0)
def _like(graph: nnx.GraphDef, state: nnx.State, others: Array, features: EncoderInput) -> Rows:
    model: Model = nnx.merge(graph, state)
    head, spec, h = model.head, model.spec.head, model.embedded(features)
    padded = head.classes_first(pad_rows(others, head.layout().class_shards, -1))
    rows = {name: values[: len(others)] for name, values in padded.items()}
    placed = spec.rows_pointing_at(
        head, norm(spec.vectors(head, rows, model.c())).mean() * h / norm(h), model.c()
    )
    scalars = set(rows) - set(spec.rows_of_vectors(head, h, model.c()))
    return placed | {
        name: placed[name] + rows[name].mean() for name in scalars if rows[name].size == len(others)
    }


def grown(model: Model, count: int) -> Model:
    """A model with room for `count` classes, which shares all but its head's rows with this one."""
    model = nnx.merge(*nnx.split(model), copy=True)
    head, padded = model.head, round_up(count, model.head.layout().class_shards)
    for name, dim in head.class_dims.items():
        old = (parameter := getattr(head, name))[...]
        widths = tuple((0, (padded - old.shape[dim]) * (axis == dim)) for axis in range(old.ndim))
        parameter.set_value(
            jax.jit(jnp.pad, static_argnums=1, out_shardings=old.sharding)(old, widths).copy()
        )
    head.num_classes = head.out_dim = count
    return model
