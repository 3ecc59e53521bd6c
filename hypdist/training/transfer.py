"""Starting a run from an earlier one, whose classes and features may be others."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.classes import Classes
from hypdist.errors import UsageError
from hypdist.sharding.layout import Layout, round_up
from hypdist.sharding.rows import NO_ROW, put_rows, take_rows
from hypdist.sharding.table import ShardedTable
from hypdist.training.inference import Classifier
from hypdist.training.record import Record
from hypdist.training.state import Blueprint


def transfer(parent: Classifier, blueprint: Blueprint) -> tuple[nnx.State, str]:
    """The initial state, with the parent's rows for the labels and features that it has; and a summary."""
    old, new = parent._record, blueprint.record
    _require_alike(old, new)
    both = nnx.merge(blueprint.graph, blueprint.initial())
    model, size = both["model"], round_up(2**15, blueprint.mesh.size)
    summary = "classes: " + _copy_rows(
        parent.model.head, model.head, old.classes.ids(new.classes.labels), size
    )
    if new.own_encoder:
        kept = nnx.state(parent.model.encoder, nnx.Not(nnx.RngState))
        nnx.update(model.encoder, jax.tree.map(jax.numpy.copy, kept))
    else:
        assert old.featurizer and new.featurizer
        sources = Classes(old.featurizer.terms).ids(new.featurizer.terms)
        summary += "; features: " + _copy_rows(parent.model.encoder, model.encoder, sources, size)
    if new.config.learn_curvature:
        nnx.update(model.curvature, nnx.state(parent.model.curvature))
    return jax.device_put(nnx.state(both), blueprint.shardings), summary


def _require_alike(old: Record, new: Record) -> None:
    for name in ("head", "dim", "curvature", "learn_curvature"):
        if (was := getattr(old.config, name)) != (now := getattr(new.config, name)):
            raise UsageError(f"{new.config.init_from} has {name} {was}, not {now}; its weights need the same")
    kinds = [(type(record.featurizer), getattr(record.featurizer, "centred", None)) for record in (old, new)]
    if kinds[0] != kinds[1]:
        raise UsageError(f"{new.config.init_from} was trained on another kind of features")


def _copy_rows(old: ShardedTable, new: ShardedTable, sources: np.ndarray, size: int) -> str:
    """`sources` has each new row's old id, or −1. They move `size` at a time, and never leave the devices."""
    kept = np.flatnonzero(sources >= 0)
    for start in range(0, len(kept), size):
        ids = np.full((2, size), NO_ROW, np.int32)
        targets = kept[start : start + size]
        ids[:, : len(targets)] = sources[targets], targets
        for name, dim in new.class_dims.items():
            parameter = getattr(new, name)
            parameter.set_value(
                _move(old.layout(), new.layout(), dim, getattr(old, name)[...], parameter[...], ids)
            )
    return f"{len(kept):,} kept, {len(sources) - len(kept):,} added, {old.num_classes - len(kept):,} dropped"


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _move(source: Layout, target: Layout, dim: int, old: Array, new: Array, ids: Any) -> Array:
    return put_rows(target, new, dim, ids[1], take_rows(source, old, dim, ids[0]).astype(new.dtype))
