"""Starting a run from an earlier one, whose classes and features may be others."""

from __future__ import annotations

import functools
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax import Array

from hypdist.data.classes import Classes
from hypdist.data.columns import Columns
from hypdist.data.vocabulary import Vocabulary
from hypdist.encoders.bag import BagEncoder
from hypdist.errors import UsageError
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.runs.record import Record
from hypdist.sharding.layout import Layout, round_up
from hypdist.sharding.rows import NO_ROW, put_rows, take_rows
from hypdist.sharding.table import ShardedTable


def transfer(parent: Ranker, path: Path, new: Record, blueprint: Blueprint) -> tuple[nnx.State, str]:
    """The initial state, with the parent's rows for the labels and features that it has; and a summary."""
    old = parent.record
    _require_alike(old, new, path)
    both = nnx.merge(blueprint.graph, blueprint.initial())
    model, size = both["model"], round_up(2**15, blueprint.mesh.size)
    sources = old.classes.ids(new.classes.labels)
    summary = "classes: " + _copy_rows(parent.model.head, model.head, sources, size)
    if isinstance(parent.model.encoder, BagEncoder):
        assert isinstance(old.featurizer, Vocabulary | Columns) and isinstance(
            new.featurizer, Vocabulary | Columns
        )
        sources = Classes(old.featurizer.terms).ids(new.featurizer.terms)
        summary += "; features: " + _copy_rows(parent.model.encoder, model.encoder, sources, size)
        if hasattr(model.encoder, "offset"):
            model.encoder.offset.set_value(parent.model.encoder.offset[...].copy())
    else:
        kept = nnx.state(parent.model.encoder, nnx.Not(nnx.RngState))
        nnx.update(model.encoder, jax.tree.map(jax.numpy.copy, nnx.to_pure_dict(kept)))
    if isinstance(parent.model.curvature, nnx.Module):
        nnx.update(model.curvature, nnx.state(parent.model.curvature))
    return jax.device_put(nnx.state(both), blueprint.shardings), summary


def _require_alike(old: Record, new: Record, path: Path) -> None:
    before, after = old.spec.settings(), new.spec.settings()
    shared = "head", "dim", "curvature", "learn_curvature"
    for name in shared if new.spec.model.encoder.arguments else (*shared, "encoder", "source", "image_size"):
        if (was := before.get(name)) != (now := after.get(name)):
            raise UsageError(f"{path} has {name} {was}, not {now}; its weights need the same")
    kinds = [(type(record.featurizer), getattr(record.featurizer, "centred", None)) for record in (old, new)]
    if kinds[0] != kinds[1]:
        raise UsageError(f"{path} was trained on another kind of features")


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
def _move(source: Layout, target: Layout, dim: int, old: Array, new: Array, ids: np.ndarray) -> Array:
    return put_rows(target, new, dim, ids[1], take_rows(source, old, dim, ids[0]).astype(new.dtype))
