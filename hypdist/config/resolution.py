"""From the flat settings to a spec. Nothing beyond this file meets a setting that is open."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from hypdist.choices import Precision, RowKind
from hypdist.config import schedule
from hypdist.config.defaults import is_adaptive, is_default, unmarked
from hypdist.config.settings import Architecture, Config, Settings, values_of
from hypdist.data.batches import batches_per_epoch
from hypdist.errors import UsageError
from hypdist.kernels.blocks import Shape
from hypdist.model.kinds import PARTS, is_model
from hypdist.model.spec import ModelSpec
from hypdist.parts import Statistics, Value, Values
from hypdist.runs.record import Record
from hypdist.runs.spec import DataSpec, RunSpec, Schedule

PLAIN: Values = {
    field.name: unmarked(field.default)
    for field in dataclasses.fields(Config)
    if field.default is not dataclasses.MISSING
}
"""The value that each setting shows when it is not given."""

_OPEN_IF_NONE = {"encoder_rate", "warmup", "max_tokens", "image_size"}
"""With hypdist's deep encoders."""


class Context(NamedTuple):
    """All that a spec depends on, besides the settings."""

    data: Statistics
    digest: str
    platform: str
    own_encoder: str | None = None
    """The kind of the user's encoder."""
    saved: Record | None = None
    """The run that resumes."""
    parent: Record | None = None
    """The run that a new one starts from."""
    own_optimizer: bool = False
    texts_digest: str | None = None
    bfloat16_pays: Callable[[Shape, int], bool] | None = None
    """Whether this CPU takes a step of rows × classes, at this dim, faster with bfloat16 products."""


def open_settings(config: Settings) -> set[str]:
    """Those that the user did not give. "steps" stands for the run's length, however that is said."""
    names = {name for name, value in values_of(Settings, config).items() if is_default(value)}
    length = all(value is None or is_default(value) for value in (config.epochs, config.steps))
    # A default may stand for an earlier run's model.
    if is_model(config.encoder) or is_default(config.encoder) or config.encoder == "resnet":
        names |= {name for name in _OPEN_IF_NONE if getattr(config, name) is None}
    return names - {"epochs", "steps"} | ({"steps"} if length else set())


def resolve(config: Settings, context: Context) -> RunSpec:
    """An open setting takes the first that there is of these.

    1. What the run that resumes chose.
    2. A recipe's preset.
    3. The value in the run that this one starts from, if its weights depend on it.
    4. What suits the data, the head and the device.
    5. The value that `Config` shows.
    """
    data, saved = context.data, context.saved
    given = values_of(Settings, config)
    earlier = saved.spec.settings() if saved else {}
    # A field of a spec that no option sets keeps the value that its run began with.
    values = earlier | {name: unmarked(value) for name, value in given.items()}
    values |= {"digest": context.digest, "texts_digest": context.texts_digest}
    adaptable = {name for name, value in given.items() if is_adaptive(value)}
    adaptable |= {name for name in open_settings(config) & _OPEN_IF_NONE if given[name] is None}

    def settle(found: Mapping[str, Value]) -> None:
        values.update({name: found[name] for name in adaptable & found.keys()})
        adaptable.difference_update(found)

    for name in open_settings(config) & earlier.keys() & set(saved.origin.chosen if saved else ()):
        values[name] = earlier[name]
        adaptable.discard(name)
    values |= _encoder(config, context)
    if context.own_optimizer:
        replaced = (
            "optimizer",
            "learning_rate",
            "encoder_rate",
            "warmup",
            "schedule",
            "weight_decay",
            "clip_norm",
        )
        refuse_unused(config, dict.fromkeys(replaced, "your own optimizer is passed to train"), saved)
        adaptable -= {"encoder_rate", "warmup"}
        values["optimizer"] = "own"
    if context.parent:
        model = context.parent.spec.model
        settle({"head": model.names["head"]})
        for part in model.parts.values():
            settle({name: getattr(part, name) for name in part.inherited})

    adapts, tuned = ModelSpec.of(values).encoder.adapts, values["encoder"] == "pretrained"
    deep = tuned or values["encoder"] == "resnet"
    settle({"dim": data.width or 128} if adapts else {})
    draft = ModelSpec.of(values)
    unused = _unused(draft, data)
    if config.freeze_encoder:
        unused |= dict.fromkeys(("encoder_rate", "remat"), "the encoder is frozen")
    refuse_unused(config, unused, saved)
    values |= {name: earlier.get(name, PLAIN[name]) for name in unused}
    adaptable -= unused.keys()

    if deep:
        settle((schedule.fine_tuning if tuned else schedule.from_scratch)(data, draft, config.optimizer))
    if values["encoder"] == "bag":
        radius = schedule.radius(
            data, draft.head, None if "logit_scale" in adaptable else draft.loss.logit_scale
        )
        if run := saved or context.parent:
            values["radius"] = run.spec.settings().get("radius")
        elif draft.head.dim > 3:  # With fewer, the length is too much of all there is to give up.
            values["radius"] = radius
    if adapts:
        reach = radius if values["encoder"] == "bag" else 1
        settle({"logit_scale": schedule.logit_scale(data, draft.head, reach)})
        for part in draft.parts.values():
            settle(part.defaults(data))
        settle({"batch_size": schedule.batch_size(data.rows)})
        settle({"learning_rate": schedule.learning_rate(data, draft.head, config.optimizer)})
    if "precision" in adaptable:
        settle({"precision": _precision(draft, DataSpec.of(values).step_rows, context)})
    if values["steps"] is None:
        batch, epochs = DataSpec.of(values).step_rows, unmarked(config.epochs)
        if deep and epochs is None:
            epochs = schedule.deep_epochs(data.rows, tuned)
        values["steps"] = (
            schedule.steps(data.rows, draft.head.dim, batch)
            if adapts and epochs is None
            else (epochs or 10) * batches_per_epoch(data.rows, batch)
        )
    if deep:
        settle({"warmup": Schedule.of(values).steps // 20})
    return RunSpec.of(values)


def _precision(model: ModelSpec, batch: int, context: Context) -> Precision:
    """On a CPU, a narrow head's products cost too little to give up their accuracy."""
    fast, data = model.head.fast_precision, context.data
    if context.platform != "cpu":
        return fast
    if fast != "bfloat16" or model.head.dim < schedule.NARROW or context.bfloat16_pays is None:
        return "highest"
    sampled = model.loss.sampled_classes
    logits = Shape(min(batch, data.rows), min(data.classes, sampled + batch) if sampled else data.classes)
    return fast if context.bfloat16_pays(logits, model.head.dim) else "highest"


def earlier_encoder(config: Settings, saved: Record | None, parent: Record | None) -> Record | None:
    """The run whose pretrained encoder this one goes on with, so that it needs no model's files."""
    earlier = saved or parent
    if earlier is None or (source := earlier.spec.settings().get("source")) is None:
        return None
    names = config.encoder, os.path.abspath(config.encoder)  # noqa: PTH100
    return earlier if is_default(config.encoder) or source in names else None


def _encoder(config: Settings, context: Context) -> Values:
    if context.own_encoder:
        return {"encoder": context.own_encoder}
    if earlier := earlier_encoder(config, context.saved, context.parent):
        return {"encoder": "pretrained", "source": earlier.spec.settings()["source"]}
    if is_model(config.encoder):
        name = unmarked(config.encoder)
        return {"encoder": "pretrained", "source": os.path.abspath(name) if Path(name).is_dir() else name}  # noqa: PTH100
    images = context.data.kind == "image" and is_default(config.encoder)
    return {"encoder": "resnet" if images else unmarked(config.encoder)}


def _unused(model: ModelSpec, data: Statistics) -> dict[str, str]:
    """Why each of some settings has no effect: it is another kind's, or its own part says so."""
    reasons: dict[str, str] = {}
    taken = {name for part in model.parts.values() for name in part.settings()}
    for kinds in PARTS:
        owners: dict[str, list[str]] = {}
        for kind, spec in kinds.items():
            for field in dataclasses.fields(spec):
                owners.setdefault(field.name, []).append(kind)
        for name in owners.keys() & PLAIN.keys() - taken:
            here = f"{kinds.option} {model.names[kinds.option]}"
            reasons[name] = f"{here} has no such setting, which is for {', '.join(owners[name])}"
        reasons |= model.parts[kinds.option].unused(data)
    return reasons


def refuse_unused(config: Settings, reasons: Mapping[str, str], saved: Record | None) -> None:
    """A value that asks for nothing is let through: the one that is shown, None, or 0."""
    accepted = saved.origin.ignored | saved.spec.settings() if saved else {}
    for name, reason in sorted(reasons.items()):
        value = getattr(config, name)
        if value and not is_default(value) and unmarked(value) not in (PLAIN[name], accepted.get(name)):
            raise UsageError(f"{name} {value} has no effect: {reason}. Leave it out")


def planned(
    architecture: Architecture, platform: str = "cpu", kind: RowKind = "sparse", width: int | None = None
) -> RunSpec:
    """For `hypdist plan`, which has no data."""
    settings = Config(train="", out="", steps=1000, **values_of(Architecture, architecture))  # type: ignore[arg-type]
    settings.check()
    return resolve(settings, Context(Statistics(kind, 10**6, 112 * (kind == "image"), width), "", platform))
