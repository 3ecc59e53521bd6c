"""Starting a run from an earlier one, whose classes and features may be others."""

from __future__ import annotations

from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

from hypdist.data.classes import Classes
from hypdist.encoders.spec import Featurized
from hypdist.errors import UsageError
from hypdist.inference.ranker import Ranker
from hypdist.model.blueprint import Blueprint
from hypdist.model.class_terms import ClassTerms
from hypdist.runs.record import Record
from hypdist.sharding.copying import copy_rows


def transfer(parent: Ranker, path: Path, new: Record, blueprint: Blueprint) -> tuple[nnx.State, str]:
    """The initial state, with the parent's rows for the labels and features that it has; and a summary."""
    old = parent.record
    _require_alike(old, new, path)
    both = nnx.merge(blueprint.graph, blueprint.initial())
    model = both["model"]
    summary = f"classes: {copy_rows(parent.model.head, model.head, old.classes.ids(new.classes.labels))}"
    encoders = Featurized(parent.model.encoder, old.featurizer), Featurized(model.encoder, new.featurizer)
    if kept := old.spec.model.encoder.take_over(*encoders):
        summary += f"; {kept}"
    if new.spec.data.is_update and model.class_terms is not None:  # Any other run fills them anew.
        _copy_class_terms(parent, model.class_terms, new)
    if isinstance(parent.model.curvature, nnx.Module):
        nnx.update(model.curvature, nnx.state(parent.model.curvature))
    return jax.device_put(nnx.state(both), blueprint.shardings), summary


def _copy_class_terms(parent: Ranker, table: ClassTerms, new: Record) -> None:
    """An update has all of the earlier features, but perhaps under other ids."""
    old, earlier = parent.record, parent.model.class_terms
    assert earlier is not None
    copy_rows(earlier, table, old.classes.ids(new.classes.labels))
    old_features, new_features = (
        record.featurizer.stored()["terms"] for record in (old, new) if record.featurizer
    )
    table.ids.set_value(jnp.take(Classes(new_features).ids(old_features).astype("int32"), table.ids[...]))
    table.factors.set_value(earlier.factors[...].copy())


def _require_alike(old: Record, new: Record, path: Path) -> None:
    before, after = old.spec.settings(), new.spec.settings()
    must_match = ["head", "dim", "curvature", "learn_curvature"]
    if not new.spec.model.encoder.arguments:  # The encoder is built in, not the user's own code.
        must_match += ["encoder", "source", "image_size"]
    for name in must_match:
        if (was := before.get(name)) != (now := after.get(name)):
            raise UsageError(f"{path} has {name} {was}, not {now}; its weights need the same")
    kinds = [
        (type(record.featurizer), record.featurizer and record.featurizer.takes) for record in (old, new)
    ]
    if kinds[0] != kinds[1]:
        raise UsageError(f"{path} was trained on another kind of features")
