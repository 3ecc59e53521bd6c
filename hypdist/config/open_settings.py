"""Open settings: those that the user leaves as None, for `resolution.resolve` to choose."""

from __future__ import annotations

import dataclasses
from typing import Any

from hypdist.config.settings import Config, Settings, values_of
from hypdist.parts import MAX_FEATURES, Values

FALLBACKS: Values = {
    "encoder": "bag",
    "head": "hyperboloid-busemann",
    "loss": "softmax",
    "dim": 64,
    "batch_size": 512,
    "precision": "highest",
    "logit_scale": 1.0,
    "init_scale": 1.0,
    "ngrams": 1,
    "char_ngrams": 0,
    "opening_words": 0,
    "max_features": MAX_FEATURES,
    "feature_dropout": 0.1,
    "class_terms": 0,
    "margin": 0.0,
    "learning_rate": 0.02,
    "label_smoothing": 0.0,
    "encoder_rate": None,
    "warmup": None,
    "max_tokens": None,
    "image_size": None,
}
"""What an open setting becomes if no earlier run, preset or default that suits the data gives it a value."""

NEUTRAL: Values = {
    field.name: field.default
    for field in dataclasses.fields(Config)
    if field.default is not dataclasses.MISSING
} | FALLBACKS
"""Each option's fallback, or else its default.

An option that has no effect on a run is normally refused, but a user may always give it this value.
"""


def given_values(kind: type, config: object) -> dict[str, Any]:
    """`values_of`, with NumPy scalars made Python's so that JSON can store them. Open settings stay None."""

    def plain(value: Any) -> object:
        if getattr(value, "shape", None) != ():
            return value
        item = value.item()
        return float(str(value)) if isinstance(item, float) else item  # float32's 0.1 stays 0.1.

    return {name: plain(value) for name, value in values_of(kind, config).items()}


def open_settings(config: Settings) -> set[str]:
    """The names of the settings left open. "steps" is among them if neither epochs nor steps is given."""
    names = {name for name in (*FALLBACKS, *config.presets) if getattr(config, name) is None}
    names -= {"epochs", "steps"}
    if config.epochs is None and config.steps is None:
        names.add("steps")
    return names
