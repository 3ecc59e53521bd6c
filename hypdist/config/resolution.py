"""Turns the flat settings into a `RunSpec`, choosing a value for each that the user left open (as None)."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hypdist.choices import Precision, RowKind
from hypdist.config.open_settings import FALLBACKS, NEUTRAL, given_values, open_settings
from hypdist.config.settings import Architecture, Config, Settings, values_of
from hypdist.data.batches import batches_per_epoch
from hypdist.encoders.schedules import NARROW, Situation
from hypdist.errors import UsageError
from hypdist.kernels.blocks import Shape
from hypdist.model.kinds import PARTS, encoder_settings
from hypdist.model.spec import ModelSpec
from hypdist.parts import Statistics, Value, Values
from hypdist.runs.record import Record
from hypdist.runs.spec import DataSpec, RunSpec, Schedule
from hypdist.training import calibration

_OF_THE_OPTIMIZER = (
    "optimizer",
    "learning_rate",
    "encoder_rate",
    "warmup",
    "schedule",
    "weight_decay",
    "clip_norm",
)

_INHERITED_AT_DEFAULT = (
    "curvature",
    "learn_curvature",
    "clamping_factor",
    "input_scale",
    "max_norm",
    "exclude_own_class",
)
"""Settings that change a model's predictions, but are never open.

With --init-from and no --forget, each that is at its default takes the earlier run's value.
"""
_FALLBACK_EPOCHS = 10


class Context(NamedTuple):
    """All that a spec depends on, besides the settings."""

    data: Statistics
    digest: str
    """A hash of the training rows. `DataSpec` describes `texts_digest` and `features_digest`."""
    platform: str
    own_encoder: str | None = None
    """`OwnCode.kind`: "own" or "own-featurized" if the user supplies the encoder, else None."""
    saved: Record | None = None
    """The run that resumes."""
    parent: Record | None = None
    """The run that a new one starts from."""
    own_optimizer: bool = False
    texts_digest: str | None = None
    bfloat16_pays: Callable[[Shape, int], bool] | None = None
    """Whether this CPU takes a step of rows × classes, at this dim, faster with bfloat16 products."""
    features_digest: str | None = None
    earlier_classes: int = 0
    """How many classes come from the parent in an update (a run on new and corrected rows only), else 0."""
    sets_rows_aside: bool = False
    """Whether training rows may be held out to calibrate on: no --valid, and each class's count is known."""
    has_valid: bool = False


@dataclasses.dataclass
class _Draft:
    """Settings on their way to a spec. Those that are still open have their fallbacks."""

    values: dict[str, Value]
    open: set[str]

    def settle(self, found: Mapping[str, Value]) -> None:
        """Takes those of these values whose settings are still open."""
        self.values |= {name: found[name] for name in self.open & found.keys()}
        self.open -= found.keys()

    def overrule(self, found: Mapping[str, Value]) -> None:
        """Takes all these values, whether or not their settings are open."""
        self.values |= found
        self.open -= found.keys()

    @property
    def model(self) -> ModelSpec:
        return ModelSpec.of(self.values)

    @property
    def step_rows(self) -> int:
        return DataSpec.of(self.values).step_rows


def resolve(config: Settings, context: Context) -> RunSpec:
    """Makes the run's spec. Each open setting takes its value from the first of these that has one.

    1. What the run that resumes chose.
    2. A recipe's preset.
    3. The value in the run that this one starts from, if its weights depend on it.
    4. What suits the data, the head and the device.
    5. Its fallback.
    """
    saved, parent, data = context.saved, context.parent, context.data
    earlier = saved.spec.settings() if saved else {}
    still_open = open_settings(config)
    # A field of a spec that no option sets keeps the value that its run began with.
    values = earlier | given_values(Settings, config)
    values |= {name: FALLBACKS[name] for name in still_open & FALLBACKS.keys()}
    draft = _Draft(values | {"digest": context.digest, "texts_digest": context.texts_digest}, still_open)

    # A run that resumes is checked against this digest only if it had one before and has one now.
    if not saved or (saved.spec.data.features_digest and context.features_digest):
        draft.overrule({"features_digest": context.features_digest})
    draft.overrule({"earlier_classes": context.earlier_classes})
    if config.init_from and not config.forget and (source := parent or saved):
        kept = source.spec.settings()
        at_default = (name for name in _INHERITED_AT_DEFAULT if values[name] == NEUTRAL[name])
        draft.overrule({name: kept[name] for name in at_default if name in kept})
    if saved:
        draft.settle({name: earlier[name] for name in saved.origin.chosen if name in earlier})
    draft.settle(config.presets)
    draft.overrule(_encoder(config, context))
    if context.own_optimizer:
        refuse_unused(
            config, dict.fromkeys(_OF_THE_OPTIMIZER, "your own optimizer is passed to train"), saved
        )
        draft.open -= {"encoder_rate", "warmup"}
        draft.overrule({"optimizer": "own"})
    if parent:
        draft.settle({"head": parent.spec.model.names["head"]})
        if not config.forget:
            draft.settle({"loss": parent.spec.model.names["loss"]})
        if context.earlier_classes:
            draft.settle({"class_terms": parent.spec.settings().get("class_terms", 0)})
        for part in parent.spec.model.parts.values():
            draft.settle({name: getattr(part, name) for name in part.inherited})

    # An update (see `Context.earlier_classes`) freezes any encoder but the bag, which alone is `cheap`.
    if context.earlier_classes and not draft.model.encoder.cheap:
        draft.overrule({"freeze_encoder": True})
    # With the user's own encoder, no default is suited to the data: open settings keep their fallbacks.
    adapts = draft.model.encoder.adapts
    if adapts:
        draft.settle({"dim": data.width or 128})  # Only a pretrained encoder has a width.
    unused = _unused(draft.model, data)
    refuse_unused(config, unused, saved)
    # A setting without effect is fixed at its saved or neutral value, so that it cannot make specs differ.
    draft.overrule({name: earlier.get(name, NEUTRAL[name]) for name in unused})
    if adapts:
        _adapt(draft, config, context)
    if "precision" in draft.open:
        draft.settle({"precision": _precision(draft.model, draft.step_rows, context)})
    if draft.values["steps"] is None:
        draft.overrule({"steps": _steps(draft, config, data.rows)})
    draft.settle({"warmup": draft.model.encoder.default_warmup(Schedule.of(draft.values).steps)})

    # A run that began with --raw-scores keeps it. A new run may plan to hold out rows to calibrate scores on.
    if saved:
        draft.overrule({"raw_scores": config.raw_scores or saved.spec.data.raw_scores})
    elif context.sets_rows_aside and not (config.raw_scores or context.earlier_classes):
        draft.overrule(calibration.plan(data.rows, Schedule.of(draft.values).steps))
    if not saved and (reason := _why_no_class_terms(draft, config, context)):
        refuse_unused(config, {"class_terms": reason}, saved)
        draft.overrule({"class_terms": 0})
    return RunSpec.of(draft.values)


def _why_no_class_terms(draft: _Draft, config: Settings, context: Context) -> str | None:
    """Class terms need rows to fit their factors on, or an earlier run's table to go on with."""
    if config.raw_scores:
        return "--raw-scores leaves the head's scores as they are"
    if context.earlier_classes:
        kept = context.parent and context.parent.spec.settings().get("class_terms")
        if kept and draft.values["class_terms"] != kept:
            raise UsageError(f"an update keeps the earlier run's class_terms, {kept}; leave it out")
        return None if kept else "the run that this one updates has none"
    if context.has_valid or draft.values.get("aside_rows"):
        return None
    return "the run is too small or too short to set rows aside and fit them; give --valid"


def _adapt(draft: _Draft, config: Settings, context: Context) -> None:
    """Settles what follows from the data and the head."""
    model = draft.model
    logit_scale = None if "logit_scale" in draft.open else model.loss.logit_scale
    suited = model.encoder.training_defaults(
        Situation(context.data, model.head, config.optimizer, logit_scale, model.loss.labels_compete)
    )
    # Some of these values have no option, such as the bag's radius. Trained weights depend on them, so they
    # come from the earlier run if there is one.
    without_option = suited.keys() - NEUTRAL.keys()
    run = context.saved or context.parent
    source = run.spec.settings() if run else suited
    draft.overrule({name: source.get(name) for name in without_option})
    draft.settle(suited)
    for part in model.parts.values():
        draft.settle(part.defaults(context.data))


def _steps(draft: _Draft, config: Settings, rows: int) -> int:
    model, epochs = draft.model, config.epochs or config.presets.get("epochs")
    if model.encoder.adapts and not epochs:
        return model.encoder.default_steps(rows, model.head.dim, draft.step_rows)
    return int(epochs or _FALLBACK_EPOCHS) * batches_per_epoch(rows, draft.step_rows)


def _precision(model: ModelSpec, batch: int, context: Context) -> Precision:
    """The default precision: the head's fast one on an accelerator, and on a CPU only if it is timed faster.

    On a CPU, a head of small dim always gets "highest": its products cost too little to give up accuracy.
    """
    fast, data = model.head.fast_precision, context.data
    if context.platform != "cpu":
        return fast
    if fast != "bfloat16" or model.head.dim < NARROW or context.bfloat16_pays is None:
        return "highest"
    sampled = model.loss.sampled_classes
    # With --negatives, a step scores only the sampled classes and the batch's own labels.
    scored_classes = min(data.classes, sampled + batch) if sampled else data.classes
    logits = Shape(min(batch, data.rows), scored_classes)
    return fast if context.bfloat16_pays(logits, model.head.dim) else "highest"


def earlier_encoder(config: Settings, saved: Record | None, parent: Record | None) -> Record | None:
    """The run whose pretrained encoder this one goes on with, so that it needs no model's files."""
    earlier = saved or parent
    if earlier is None or (source := earlier.spec.settings().get("source")) is None:
        return None
    if config.encoder is None or source in (config.encoder, os.path.abspath(config.encoder)):  # noqa: PTH100
        return earlier
    return earlier if earlier.featurizer and config.encoder == earlier.featurizer.pinned_source else None


def _encoder(config: Settings, context: Context) -> Values:
    if context.own_encoder:
        return {"encoder": context.own_encoder}
    if earlier := earlier_encoder(config, context.saved, context.parent):
        settings = earlier.spec.settings()
        return {name: settings[name] for name in ("encoder", "source")}
    return encoder_settings(config.encoder, context.data.kind)


def _unused(model: ModelSpec, data: Statistics) -> dict[str, str]:
    """The model's settings that have no effect, each with the reason.

    Either the setting belongs to another kind of encoder, head or loss, or the chosen kind reports it unused.
    """
    reasons: dict[str, str] = {}
    in_model = {name for part in model.parts.values() for name in part.settings()}
    options_not_in_model = NEUTRAL.keys() - in_model
    for kinds in PARTS:  # One table each for the encoders, the heads and the losses.
        owners: dict[str, list[str]] = {}  # For each setting, the kinds that have it.
        for kind, spec_class in kinds.items():
            for field in dataclasses.fields(spec_class):
                owners.setdefault(field.name, []).append(kind)
        for name in owners.keys() & options_not_in_model:
            here = f"{kinds.option} {model.names[kinds.option]}"
            reasons[name] = f"{here} has no such setting, which is for {', '.join(owners[name])}"
        reasons |= model.parts[kinds.option].unused(data)
    if model.encoder.freeze_encoder:
        reasons |= dict.fromkeys(("encoder_rate", "remat"), "the encoder is frozen")
    return reasons


def refuse_unused(config: Settings, reasons: Mapping[str, str], saved: Record | None) -> None:
    """Raises if the user gave an option that has no effect. `reasons` maps each such option to why.

    It accepts 0, False and None, the option's value in `NEUTRAL`, and the value that `saved` began with.
    """
    accepted = (saved.origin.ignored | saved.spec.settings()) if saved else {}
    given = given_values(type(config), config)
    for name, reason in sorted(reasons.items()):
        if given[name] and given[name] not in (NEUTRAL[name], accepted.get(name)):
            raise UsageError(f"{name} {given[name]} has no effect: {reason}. Leave it out")


def planned(
    architecture: Architecture,
    platform: str = "cpu",
    kind: RowKind = "sparse",
    width: int | None = None,
    classes: int = 0,
) -> RunSpec:
    """A spec for `hypdist plan`, which has no data: it assumes a million rows, and images of side 112.

    Without a count of `classes`, the model has no class terms.
    """
    settings = Config(train="", out="", steps=1000, **values_of(Architecture, architecture))  # type: ignore[arg-type]
    settings.check()
    data = Statistics(kind, rows=10**6, row_size=112 if kind == "image" else 0, width=width, classes=classes)
    return resolve(settings, Context(data, digest="", platform=platform, has_valid=classes > 0))
