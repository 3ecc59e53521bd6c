"""Bringing the config.json of any earlier release up to date. tests/training/formats has one of each."""

from __future__ import annotations

from typing import Any

FORMAT = 2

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

_OPTIONAL = {"init_scale": 1.0, "opening_words": 0}
"""Settings that a run may lack, with the value that it then had."""


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    if header["hypdist_format"] == 1:
        header = _from_format_1(header)
    lacking = {name: value for name, value in _OPTIONAL.items() if name not in header["config"]}
    return header | {"config": header["config"] | lacking, "chosen": [*header["chosen"], *lacking]}


def _from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not note which settings were left open, so those at its defaults count as such."""
    config = header["config"] | {"char_ngrams": 0}
    if config["epochs"] is None and config["steps"] is None:
        config["epochs"] = 10
    chosen = [name for name, default in _FORMAT_1_DEFAULTS.items() if config[name] == default]
    return header | {"config": config, "chosen": chosen, "padded_bags": True}
