"""Everything about the runs of earlier releases. tests/runs/formats has one of each format."""

from __future__ import annotations

import re

from hypdist.choices import Json
from hypdist.parts import Values

FORMAT = 5

_FORMAT_1_DEFAULTS = {
    "head": "hyperboloid-busemann",
    "dim": 64,
    "batch_size": 512,
    "logit_scale": 1.0,
    "ngrams": 1,
    "char_ngrams": 0,
    "max_features": 200_000,
    "feature_dropout": 0.1,
    "learning_rate": 0.02,
    "epochs": 10,
    "label_smoothing": 0.0,
}

_FORMAT_2_OPTIONAL = {"init_scale": 1.0, "opening_words": 0}
"""Settings that a format 2 run may lack, with the values that it ran with. They join `Origin.chosen`."""

_FORMAT_2_TEXTS = {"head", "optimizer", "precision", "loss", "table_dtype", "profile"}
"""The settings that really are strings. Any other string is a NumPy scalar that was saved with `str`."""

_FORMAT_2_READING = ("format", "label_column", "text_column", "label_separator")

_RECIPE_FILE = re.compile(r"(.*[/\\])?(icd10|cities\d+|wordnet)(-tuning)?-data[/\\]train\.tsv")

_SET_BY_RECIPES = """dim batch_size ngrams char_ngrams opening_words max_features feature_dropout negatives
    label_smoothing logit_scale init_scale learning_rate steps"""
"""Recipes passed their defaults on as if the user had given them. A `_RECIPE_FILE` marks such a run."""


def upgraded(header: dict[str, Json], features: Json) -> dict[str, Json]:
    """The content of config.json in today's format, given that of features.json."""
    # A header without this key predates Grain data sets. Then only a run with the user's own `featurize`
    # stored no features.
    header = {"own_featurize": features is None} | header
    for version, migrate in enumerate((_from_format_1, _from_format_2, _from_format_3, _from_format_4), 1):
        if header["hypdist_format"] == version:
            header = migrate(header) | {"hypdist_format": version + 1}
    return header


def _from_format_1(header: dict[str, Json]) -> dict[str, Json]:
    """Format 1 did not note which settings the user left unset. Assume those that equal its defaults."""
    config = header["config"] | {"char_ngrams": 0, "optimizer": "adam", "loss": "softmax"}
    if config["epochs"] is None and config["steps"] is None:
        config["epochs"] = 10
    chosen = [name for name, default in _FORMAT_1_DEFAULTS.items() if config[name] == default]
    return header | {"config": config, "chosen": chosen, "padded_bags": True}


def _from_format_2(header: dict[str, Json]) -> dict[str, Json]:
    """Format 2 stored the options as one flat dictionary, even those without effect (`Origin.ignored`)."""
    from hypdist.runs.spec import RunSpec  # It imports JAX, which an export's shortcut does without.

    config = header["config"]
    lacking = {name: value for name, value in _FORMAT_2_OPTIONAL.items() if name not in config}
    chosen = {"steps" if name == "epochs" else name for name in (*header["chosen"], *lacking)}
    if config["precision"] == "highest":  # The default, on any device.
        chosen.add("precision")
    if _RECIPE_FILE.fullmatch(config["train"]):
        chosen.update(_SET_BY_RECIPES.split())

    reading = {name: config.get(name) for name in _FORMAT_2_READING}
    places = ("train", "valid", "hierarchy", "out", "init_from", "cache", "mesh", "coordinator", "cluster")
    given: Values = lacking | reading
    for name, value in config.items():
        if name not in (*places, *reading, "implementation"):
            given[name] = value if name in _FORMAT_2_TEXTS else _number(value)
    if not header["own_encoder"]:
        encoder = "bag"
    elif header["own_featurize"]:
        encoder = "own-featurized"
    else:
        encoder = "own"
    spec = RunSpec.of(
        given
        | {
            "encoder": encoder,
            "padded": header["padded_bags"],
            "digest": header["data_digest"],
            "steps": header["total_steps"],
            "decays_all": True,
        }
    )
    kept = spec.settings()
    origin = {
        "chosen": sorted(chosen),
        "ignored": {name: value for name, value in given.items() if name not in kept and value is not None},
        "parent": [config["init_from"]] if config.get("init_from") else [],
        "reading": reading | {"literal": True},
    }
    return {"spec": spec.sections(), "origin": origin, "backend": header.get("backend")}


def _from_format_3(header: dict[str, Json]) -> dict[str, Json]:
    """Format 3 accepted some rows that are now refused, noted no columns, and had no calibration.

    So `vetted` lets the run resume on those rows, and `raw_scores` keeps it uncalibrated. Its `literal` is
    today's `exact_labels`.
    """
    old = header["origin"]["reading"]
    reading = {name: old.get(name) for name in (*_FORMAT_2_READING, "image_column")}
    reading |= {"exact_labels": old.get("literal", False), "vetted": True}
    spec = header["spec"] | {"data": header["spec"]["data"] | {"raw_scores": True}}
    return header | {"spec": spec, "origin": header["origin"] | {"reading": reading}}


def _from_format_4(header: dict[str, Json]) -> dict[str, Json]:
    """Format 4 had no class terms. As if they had been chosen, they stay at 0 when the run resumes."""
    origin = header["origin"]
    return header | {"origin": origin | {"chosen": [*origin["chosen"], "class_terms"]}}


def _number(value: Json) -> Json:
    if not isinstance(value, str):
        return value
    if value in ("True", "False"):
        return value == "True"
    return int(value) if value.isdecimal() else float(value)
