"""From a `Config` to a job: its rows are read and measured, and its settings resolved. Nothing is written."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from hypdist import __version__
from hypdist.config import files
from hypdist.config.open_settings import FALLBACKS, NEUTRAL, given_values, open_settings
from hypdist.config.resolution import Context, earlier_encoder, refuse_unused, resolve
from hypdist.config.settings import Config, values_of
from hypdist.data import formats
from hypdist.data.cache import digest
from hypdist.data.columns import column_name, numbered
from hypdist.data.corpus import Corpus
from hypdist.data.rows import Label, Reading, ReadingOptions
from hypdist.data.side_files import read_hierarchy
from hypdist.encoders.custom.code import OwnCode
from hypdist.encoders.inputs import is_path, shared_cache
from hypdist.errors import UsageError
from hypdist.folders import address
from hypdist.model.kinds import ENCODERS, encoder_settings, is_factory
from hypdist.runs.folder import RunFolder
from hypdist.runs.record import Logging, Origin, Record
from hypdist.runs.spec import RunSpec
from hypdist.sharding import peers
from hypdist.training import inheritance, prepare
from hypdist.training.backends import bfloat16_pays
from hypdist.training.job import Hooks, Job

_COLUMN_OPTIONS = "label_column", "text_column", "image_column", "label_separator"
_FILES = "valid", "hierarchy", "class_texts", "init_from"


def job_of(
    config: Config,
    own: OwnCode | None = None,
    classes: int | Sequence[Label] | None = None,
    hooks: Hooks | None = None,
) -> Job:
    own, hooks, folder = own or OwnCode(), hooks or Hooks(), RunFolder(config.out)
    _agree_on_settings(config, own)
    saved = folder.saved()
    peers.require_same({"the step that they find in --out": peers.count() > 1 and folder.latest_step()})
    parent = RunFolder(config.init_from).read() if config.init_from and not saved else None
    # What a run has taken over from its parent is in its own folder, once it resumes.
    earlier = None if config.forget or not config.init_from else parent or saved
    reading, run = _reading(config, saved, earlier), files.located(config.out)
    cache = shared_cache(config.cache and Path(config.cache), [config.train, config.valid])
    own, width = _encoder(config, own, saved, parent)
    rows = prepare.read(cache, config.train, reading, own, classes, run, bool(saved))
    reading, earlier_classes = _settled(reading, rows), 0
    if earlier and not reading.vetted and classes is None:
        rows, earlier_classes = inheritance.with_earlier_classes(rows, earlier, reading, resumes=bool(saved))
    if config.class_texts or rows.classes.texts:
        rows = prepare.with_texts(cache, rows, config.class_texts and Path(config.class_texts), reading, run)
    hierarchy = next((record.hierarchy for record in (saved, earlier) if record), None)
    if config.hierarchy:
        hierarchy = read_hierarchy(Path(config.hierarchy), reading, rows.classes)
    if peers.count() > 1:
        tree = hierarchy and digest(hierarchy.edges())[:12]
        peers.require_same({"the training rows or their order": rows.digest[:12], "the hierarchy": tree})

    statistics = dataclasses.replace(rows.statistics, width=width, classes=len(rows.classes))
    context = Context(
        statistics,
        rows.digest,
        jax.default_backend(),
        own.kind,
        saved,
        parent,
        hooks.optimizer is not None,
        rows.texts_digest,
        functools.partial(bfloat16_pays, cache.folder),
        rows.features_digest,
        earlier_classes,
        sets_rows_aside=config.valid is None and rows.classes.counts is not None,
    )
    spec = resolve(config, context)
    refuse_unused(config, _unused(config, reading, spec), saved)
    peers.require_same(spec.settings())
    origin = _origin(config, reading, saved)
    if saved:
        _require_same_run(folder, saved, spec, config.init_from)
    stopped = saved.stopped if saved and saved.spec == spec else None
    prepare.require_room(len(rows.classes), spec)
    featurizer = prepare.featurizer_for(cache, rows, spec, saved, parent)

    settings = given_values(Config, config)
    # An update's few rows are unlike the rest, so it keeps the scores of the run that it goes on from.
    keeps_scores = parent and spec.data.is_update and not spec.data.raw_scores
    calibration = parent.with_other_weights().calibration if parent and keeps_scores else None
    pinned_source = featurizer.pinned_source if featurizer else None
    return Job(
        record=Record(
            spec, rows.classes, featurizer, hierarchy, origin, stopped=stopped, calibration=calibration
        ),
        rows=rows,
        valid=config.valid,
        own=own,
        hooks=hooks,
        folder=folder,
        saved=saved,
        parent=None if saved else config.init_from,
        logging=Logging.of(settings | {"profiled": config.profiled_steps(), "cache": cache.folder}),
        cache=cache,
        implementation=config.implementation,
        repeat=None if own.kind or hooks.optimizer else _repeating(config, spec, pinned_source),
    )


def _reading(config: Config, saved: Record | None, earlier: Record | None) -> Reading:
    """Without column options, those of the run that this one goes on from hold, if they suit the file."""
    reading = Reading(**values_of(ReadingOptions, config))
    stored = [record.origin.reading for record in (saved, earlier) if record]
    exact_labels = reading.exact_labels or any(one.exact_labels for one in stored)
    reading = dataclasses.replace(reading, exact_labels=exact_labels, vetted=bool(saved and stored[0].vetted))
    if earlier is None or not is_path(config.train) or any(getattr(config, name) for name in _COLUMN_OPTIONS):
        return reading
    options = {
        name: getattr(stored[-1], name) for name in (*_COLUMN_OPTIONS, "trained_label", "trained_content")
    }
    inherited = dataclasses.replace(reading, **options)
    if not (path := formats.paths_of(Path(config.train))[0]).is_file():
        return reading
    rows = [set(map(column_name, row)) for row in formats.column_names(path, reading)]

    def has_columns(one: Reading) -> bool:
        wanted = [set(map(column_name, options)) for options in one.wanted(True)]
        return any(all(row & names for names in wanted) for row in rows)

    suits = not has_columns(reading) if numbered(inherited.wanted(True)) else has_columns(inherited)
    return inherited if suits and rows else reading


def _settled(reading: Reading, rows: prepare.TrainingRows) -> Reading:
    """With the columns that the training rows came from, which later files must have."""
    if reading.vetted or not isinstance(rows.content, Corpus):
        return reading
    declared = rows.content.declared
    if rows.content.kind not in ("text", "image"):  # A vector is known by its type, whatever its name.
        declared = declared._replace(content_columns=())
    return dataclasses.replace(reading.settled(declared), feature_columns=list(declared.columns))


def _encoder(
    config: Config, own: OwnCode, saved: Record | None, parent: Record | None
) -> tuple[OwnCode, int | None]:
    """The user's code, and the width of a pretrained encoder. Either is found before the rows are read."""
    if own.kind:
        refuse_unused(config, {"encoder": "your own encoder is passed to train"}, saved)
        return own, None
    if config.encoder and is_factory(config.encoder):
        run, given = saved or parent, given_values(Config, config)
        earlier: dict[str, Any] = FALLBACKS | config.presets | (run.spec.settings() if run else {})
        dim, max_features = (given[name] or earlier[name] for name in ("dim", "max_features"))
        return OwnCode.from_factory(config.encoder, dim, max_features, given["seed"]), None
    if run := earlier_encoder(config, saved, parent):
        featurizer = run.featurizer
    else:
        featurizer = ENCODERS.spec(encoder_settings(config.encoder)).given_featurizer()
    return own, featurizer.output_width if featurizer else None


def _agree_on_settings(config: Config, own: OwnCode) -> None:
    """A host may keep its files where it likes, so those are compared later, by their content."""
    settings = values_of(Config, config)
    files = {name: "none" if settings[name] is None else "one" for name in _FILES}
    apart = ("train", "cache", "process_id", "coordinator", "peer_timeout", "mesh", "workers", "presets")
    out = address(config.out) or os.path.abspath(config.out)  # noqa: PTH100
    facts = {name: value for name, value in settings.items() if name not in apart} | files | {"out": out}
    peers.require_same(facts | {"own encoder": own.kind, "hypdist": __version__, "jax": jax.__version__})


def _unused(config: Config, reading: Reading, spec: RunSpec) -> dict[str, str]:
    """As `resolve` finds for the model's settings."""
    paths = [
        Path(source) for source in (config.train, config.valid) if source is not None and is_path(source)
    ]
    reasons = {} if paths else {"format": "the rows come from no file"}
    columns = [
        name for name, value in values_of(ReadingOptions, config).items() if value and name in _COLUMN_OPTIONS
    ]
    if columns and not any(formats.may_have_columns(path, reading) for path in paths):
        reasons |= dict.fromkeys(columns, "the rows are in a format without columns")
    if config.profiled_steps().start > spec.schedule.steps:
        reasons["profile"] = f"the run ends at step {spec.schedule.steps}"
    if config.init_from is None:
        reasons["forget"] = "there is no --init-from"
    if spec.data.texts_digest is None:
        reasons["exclude_own_class"] = "there are no --class-texts to find it by"
    if config.valid is None:
        reasons["patience"] = "there is no --valid to judge by"
    return reasons


def _names(parent: Path | None) -> set[str]:
    return {str(parent), files.located(parent)} if parent else set()


def _origin(config: Config, reading: Reading, saved: Record | None) -> Origin:
    earlier = saved.origin if saved else Origin()
    chosen, parent = (
        open_settings(config).union(earlier.chosen),
        _names(config.init_from).union(earlier.parent),
    )
    return Origin(sorted(chosen), earlier.ignored, sorted(parent), reading)


def _require_same_run(folder: RunFolder, saved: Record, spec: RunSpec, parent: Path | None) -> None:
    changes = spec.differences(saved.spec, folder.latest_step())
    if (parent or saved.origin.parent) and _names(parent).isdisjoint(saved.origin.parent):
        changes.append(f"init_from {next(iter(saved.origin.parent), None)}, not {parent}")
    if changes:
        raise UsageError(
            f"{folder.path} holds a run with {'; '.join(changes)}. Repeat its settings to resume, "
            "or choose another --out"
        )


def _repeating(config: Config, spec: RunSpec, pinned_source: str | None) -> str | None:
    """A file that leaves nothing open, and nothing to this machine. None where rows come from code."""
    paths = {name: getattr(config, name) for name in ("train", *_FILES)}
    if not all(path is None or is_path(path) for path in paths.values()):
        return None
    others = [*values_of(ReadingOptions, config), "checkpoint_every", "keep_checkpoints", "log_every"]
    values = {name: path and files.located(path) for name, path in paths.items()} | spec.settings()
    options = given_values(Config, config)
    values |= {name: options[name] for name in others}
    values["encoder"] = pinned_source or values.get("source", values["encoder"])
    return files.repeating(
        {
            name: value
            for name, value in values.items()
            if name in options and (value is not None or NEUTRAL[name] is not None)
        }
    )
