"""From the flat settings to a spec. Nothing beyond this file meets a setting that is open."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from hypdist.config import schedule
from hypdist.config.defaults import is_adaptive, is_default, unmarked
from hypdist.config.settings import Architecture, Config, Settings, values_of
from hypdist.data.batches import batches_per_epoch
from hypdist.errors import UsageError
from hypdist.model.kinds import PARTS
from hypdist.model.spec import ModelSpec
from hypdist.parts import Statistics, Value, Values
from hypdist.runs.record import Record
from hypdist.runs.spec import DataSpec, RunSpec

PLAIN: Values = {
    field.name: unmarked(field.default)
    for field in dataclasses.fields(Config)
    if field.default is not dataclasses.MISSING
}
"""The value that each setting shows when it is not given."""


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


def open_settings(config: Settings) -> set[str]:
    """Those that the user did not give. "steps" stands for the run's length, however that is said."""
    names = {name for name, value in values_of(Settings, config).items() if is_default(value)}
    length = all(value is None or is_default(value) for value in (config.epochs, config.steps))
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
    values = earlier | {name: unmarked(value) for name, value in given.items()} | {"digest": context.digest}
    adaptable = {name for name, value in given.items() if is_adaptive(value)}
    if context.own_encoder:
        refuse_unused(config, {"encoder": "your own encoder is passed to train"}, saved)
        values["encoder"] = context.own_encoder

    def settle(found: Mapping[str, Value]) -> None:
        values.update({name: found[name] for name in adaptable & found.keys()})
        adaptable.difference_update(found)

    for name in open_settings(config) & earlier.keys() & set(saved.origin.chosen if saved else ()):
        values[name] = earlier[name]
        adaptable.discard(name)
    if context.parent:
        model = context.parent.spec.model
        settle({"head": model.names["head"]})
        for part in model.parts.values():
            settle({name: getattr(part, name) for name in part.inherited})

    adapts = ModelSpec.of(values).encoder.adapts
    settle({"dim": 128} if adapts else {})
    draft = ModelSpec.of(values)
    unused = _unused(draft, data)
    refuse_unused(config, unused, saved)
    values |= {name: earlier.get(name, PLAIN[name]) for name in unused}
    adaptable -= unused.keys()

    settle({"precision": "highest" if context.platform == "cpu" else draft.head.tuning.precision})
    if adapts:
        for part in draft.parts.values():
            settle(part.defaults(data))
        settle({"batch_size": schedule.batch_size(data.rows)})
        settle({"learning_rate": schedule.learning_rate(data, draft.head, config.optimizer)})
    if values["steps"] is None:
        batch, epochs = DataSpec.of(values).batch_size, unmarked(config.epochs)
        values["steps"] = (
            schedule.steps(data.rows, draft.head.dim, batch)
            if adapts and epochs is None
            else (epochs or 10) * batches_per_epoch(data.rows, batch)
        )
    return RunSpec.of(values)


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


def planned(architecture: Architecture, platform: str = "cpu") -> RunSpec:
    """For `hypdist plan`, which has no data."""
    settings = Config(train="", out="", steps=1000, **values_of(Architecture, architecture))  # type: ignore[arg-type]
    settings.check()
    return resolve(settings, Context(Statistics("sparse", 10**6), "", platform))
