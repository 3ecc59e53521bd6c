"""Makes a `Job` from a `Config`: reads the rows and resolves the settings. The run folder is not written."""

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
_OPTIONAL_PATHS = "valid", "hierarchy", "class_texts", "init_from"


def job_of(
    config: Config,
    own: OwnCode | None = None,
    classes: int | Sequence[Label] | None = None,
    hooks: Hooks | None = None,
) -> Job:
    """Reads the training rows, chooses the open settings, and gathers all that training needs.

    Up to two stored runs take part. `saved` is the run in --out, which resumes. `parent` is the run in
    --init-from, which is read only if nothing resumes.

    The other arguments are what a Python caller passed to `hypdist.train`: `own` has their encoder and
    featurize function, `classes` the labels of a Grain data set, and `hooks` their optimizer and callbacks.
    """
    own, hooks, folder = own or OwnCode(), hooks or Hooks(), RunFolder(config.out)
    _agree_on_settings(config, own)
    saved = folder.saved()
    if peers.count() > 1:
        peers.require_same({"the step that they find in --out": folder.latest_step()})
    parent = RunFolder(config.init_from).read() if config.init_from and not saved else None
    # `earlier` is the run whose classes, columns and hierarchy this one inherits. On resuming it is `saved`,
    # which already holds what it took from its parent.
    earlier = (parent or saved) if config.init_from and not config.forget else None
    reading = _reading(config, saved, earlier)
    run_path = address(config.out) or str(Path(config.out).absolute())
    cache = shared_cache(config.cache and Path(config.cache), [config.train, config.valid])
    own, width = _encoder(config, own, saved, parent)
    rows = prepare.read(cache, config.train, reading, own, classes, run_path, resumes=bool(saved))
    reading = _with_trained_columns(reading, rows)
    earlier_classes = 0
    # A `vetted` run resumes from an older version of hypdist, and its rows are read as they were then.
    if earlier and not reading.vetted and classes is None:
        rows, earlier_classes = inheritance.with_earlier_classes(rows, earlier, reading, resumes=bool(saved))
    if config.class_texts or rows.classes.texts:
        texts_path = config.class_texts and Path(config.class_texts)
        rows = prepare.with_texts(cache, rows, texts_path, reading, run_path)
    hierarchy = next((record.hierarchy for record in (saved, earlier) if record), None)
    if config.hierarchy:
        hierarchy = read_hierarchy(Path(config.hierarchy), reading, rows.classes)
    if peers.count() > 1:
        hierarchy_digest = hierarchy and digest(hierarchy.edges())[:12]
        peers.require_same(
            {"the training rows or their order": rows.digest[:12], "the hierarchy": hierarchy_digest}
        )

    statistics = dataclasses.replace(rows.statistics, width=width, classes=len(rows.classes))
    context = Context(
        data=statistics,
        digest=rows.digest,
        platform=jax.default_backend(),
        own_encoder=own.kind,
        saved=saved,
        parent=parent,
        own_optimizer=hooks.optimizer is not None,
        texts_digest=rows.texts_digest,
        bfloat16_pays=functools.partial(bfloat16_pays, cache.folder),
        features_digest=rows.features_digest,
        earlier_classes=earlier_classes,
        sets_rows_aside=config.valid is None and rows.classes.counts is not None,
        has_valid=config.valid is not None,
    )
    spec = resolve(config, context)
    refuse_unused(config, _unused(config, reading, spec), saved)
    peers.require_same(spec.settings())
    origin = _origin(config, reading, saved)
    if saved:
        _require_same_run(folder, saved, spec, config.init_from)
    # A run that stopped early stays stopped, unless its settings have changed.
    stopped = saved.stopped if saved and saved.spec == spec else None
    prepare.require_room(len(rows.classes), spec)
    featurizer = prepare.featurizer_for(cache, rows, spec, saved, parent)

    settings = given_values(Config, config)
    # An update trains only on new and corrected rows, which are no fair sample to calibrate scores on.
    keeps_calibration = parent and spec.data.is_update and not spec.data.raw_scores
    calibration = parent.with_other_weights().calibration if parent and keeps_calibration else None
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
        repeat=None if own.kind or hooks.optimizer else _repeat_toml(config, spec, pinned_source),
    )


def _reading(config: Config, saved: Record | None, earlier: Record | None) -> Reading:
    """How to read the training rows. With no column options given, `earlier`'s apply if they fit the file."""
    reading = Reading(**values_of(ReadingOptions, config))
    stored = [record.origin.reading for record in (saved, earlier) if record]
    exact_labels = reading.exact_labels or any(one.exact_labels for one in stored)
    # Only a run saved in an old format is `vetted`. It resumes without the checks of rows that came later.
    vetted = bool(saved and saved.origin.reading.vetted)
    reading = dataclasses.replace(reading, exact_labels=exact_labels, vetted=vetted)
    if earlier is None or not is_path(config.train) or any(getattr(config, name) for name in _COLUMN_OPTIONS):
        return reading
    column_fields = (*_COLUMN_OPTIONS, "trained_label", "trained_content")
    earlier_columns = {name: getattr(earlier.origin.reading, name) for name in column_fields}
    inherited = dataclasses.replace(reading, **earlier_columns)
    path = formats.paths_of(Path(config.train))[0]
    if not path.is_file():
        return reading
    # A table's header has not been found yet, so several rows may be it. A format without columns has none.
    possible_headers = [set(map(column_name, row)) for row in formats.column_names(path, reading)]

    def has_columns(one: Reading) -> bool:
        """Whether some header has every column that `one` reads, under any of that column's names."""
        wanted = [set(map(column_name, names)) for names in one.wanted(labelled=True)]
        return any(all(header & names for names in wanted) for header in possible_headers)

    # If the earlier run gave its columns by number, no header can confirm them. They then apply unless this
    # file has a header with the default column names.
    by_number = numbered(inherited.wanted(labelled=True))
    fits = not has_columns(reading) if by_number else has_columns(inherited)
    return inherited if fits and possible_headers else reading


def _with_trained_columns(reading: Reading, rows: prepare.TrainingRows) -> Reading:
    """Notes in `reading` which columns the training rows came from, since later files must have them."""
    if reading.vetted or not isinstance(rows.content, Corpus):
        return reading
    declared = rows.content.declared
    if rows.content.kind not in ("text", "image"):  # A vector is known by its type, whatever its name.
        declared = declared._replace(content_columns=())
    return dataclasses.replace(reading.settled(declared), feature_columns=list(declared.columns))


def _encoder(
    config: Config, own: OwnCode, saved: Record | None, parent: Record | None
) -> tuple[OwnCode, int | None]:
    """Returns the user's own code, and a pretrained encoder's output width (None for any other encoder).

    It runs before the rows are read, so that a wrong --encoder fails early.
    """
    if own.kind:
        refuse_unused(config, {"encoder": "your own encoder is passed to train"}, saved)
        return own, None
    if config.encoder and is_factory(config.encoder):
        # The factory needs its sizes now, before `resolve` can choose those that are open.
        run = saved or parent
        given = given_values(Config, config)
        defaults: dict[str, Any] = FALLBACKS | config.presets | (run.spec.settings() if run else {})
        dim = given["dim"] or defaults["dim"]
        max_features = given["max_features"] or defaults["max_features"]
        return OwnCode.from_factory(config.encoder, dim, max_features, given["seed"]), None
    # Only a pretrained encoder has a featurizer before any row is read, and that knows the output's width.
    if run := earlier_encoder(config, saved, parent):
        featurizer = run.featurizer
    else:
        featurizer = ENCODERS.spec(encoder_settings(config.encoder)).given_featurizer()
    return own, featurizer.output_width if featurizer else None


def _agree_on_settings(config: Config, own: OwnCode) -> None:
    """Raises unless all processes have the same settings and versions.

    Input paths may differ between hosts, so this compares only whether each is given. `job_of` compares the
    files' content later.
    """
    settings = values_of(Config, config)
    paths = {name: "none" if settings[name] is None else "one" for name in _OPTIONAL_PATHS}
    skipped = ("train", "cache", "process_id", "coordinator", "peer_timeout", "mesh", "workers", "presets")
    out = address(config.out) or os.path.abspath(config.out)  # noqa: PTH100
    facts = {name: value for name, value in settings.items() if name not in skipped} | paths | {"out": out}
    peers.require_same(facts | {"own encoder": own.kind, "hypdist": __version__, "jax": jax.__version__})


def _unused(config: Config, reading: Reading, spec: RunSpec) -> dict[str, str]:
    """The data and run options that have no effect here, each with the reason. `resolve` does the model's."""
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


def _parent_paths(parent: Path | None) -> set[str]:
    """--init-from as typed and as an absolute path. A command that resumes may match either."""
    return {str(parent), files.located(parent)} if parent else set()


def _origin(config: Config, reading: Reading, saved: Record | None) -> Origin:
    """What a later command needs in order to resume this run, added to what `saved` already records.

    That is which settings hypdist chose, the spellings of --init-from, and how the rows are read.
    """
    earlier = saved.origin if saved else Origin()
    chosen = open_settings(config).union(earlier.chosen)
    parent = _parent_paths(config.init_from).union(earlier.parent)
    return Origin(sorted(chosen), earlier.ignored, sorted(parent), reading)


def _require_same_run(folder: RunFolder, saved: Record, spec: RunSpec, parent: Path | None) -> None:
    changes = spec.differences(saved.spec, folder.latest_step())
    if (parent or saved.origin.parent) and _parent_paths(parent).isdisjoint(saved.origin.parent):
        changes.append(f"init_from {next(iter(saved.origin.parent), None)}, not {parent}")
    if changes:
        raise UsageError(
            f"{folder.path} holds a run with {'; '.join(changes)}. Repeat its settings to resume, "
            "or choose another --out"
        )


def _repeat_toml(config: Config, spec: RunSpec, pinned_source: str | None) -> str | None:
    """The text of the run's repeat.toml, or None if some rows come from Python rather than from files.

    It has the resolved settings, absolute paths and a Hub model's name@commit (`pinned_source`), so that a
    repeat chooses nothing anew.
    """
    paths = {name: getattr(config, name) for name in ("train", *_OPTIONAL_PATHS)}
    if not all(path is None or is_path(path) for path in paths.values()):
        return None
    others = [*values_of(ReadingOptions, config), "checkpoint_every", "keep_checkpoints", "log_every"]
    values = {name: path and files.located(path) for name, path in paths.items()} | spec.settings()
    options = given_values(Config, config)
    values |= {name: options[name] for name in others}
    values["encoder"] = pinned_source or values.get("source", values["encoder"])
    # Only options go into the file. None is written only where it differs from the default, as for max_norm.
    return files.repeat_toml(
        {
            name: value
            for name, value in values.items()
            if name in options and (value is not None or NEUTRAL[name] is not None)
        }
    )
