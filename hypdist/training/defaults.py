"""Values for the settings that the user left open."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hypdist.choices import Precision
from hypdist.data.batches import batches_per_epoch
from hypdist.data.columns import SMALL
from hypdist.data.corpus import Corpus
from hypdist.training.config import Auto, Config, Settings, values_of
from hypdist.training.record import Record

Given = TypeVar("Given", bound=Settings)

INHERITED = ("head", "dim", "ngrams", "char_ngrams", "opening_words", "logit_scale")
"""What a run takes over from the one that it starts from."""

NARROW = 32
"""Below this dim the classes are crowded, and take longer to find their places."""


class Tuning(NamedTuple):
    """What suits one head. A pair has the value for a narrow dim, then that for any other."""

    logit_scale: tuple[float, float]
    rate_factor: tuple[float, float]
    init_scale: float
    precision: Precision = "bfloat16"
    """On an accelerator."""


_HYPERPLANE = Tuning((3, 20), (2.5, 0.5), 1)
_BUSEMANN = Tuning((2, 3), (0.75, 1), 0.1)

TUNINGS = {
    "poincare": Tuning((3, 10), (2.5, 0.5), 0.02),
    "poincare-pp": Tuning((1.5, 10), (2.5, 0.5), 1),  # Its logit has a factor 2 of its own.
    "hyperboloid": _HYPERPLANE,
    "pv": _HYPERPLANE,
    "fgg": Tuning((30, 30), (2.5, 1), 0.2),
    "poincare-busemann": _BUSEMANN,
    "hyperboloid-busemann": _BUSEMANN,
    "distance": Tuning(
        (8, 8), (1.5, 3), 1, "bfloat16x3"
    ),  # Near classes differ by a small part of a product.
    "linear": Tuning((3, 0.75), (3, 1.5), 0.1),
    "cosine": Tuning((1.5, 0.75), (1, 1), 0.1),
}


def left_open(config: Settings) -> list[str]:
    names = [name for name, value in values_of(Settings, config).items() if isinstance(value, Auto)]
    return names + ["epochs", "steps"] * (config.epochs is None and config.steps is None)


def resolve(
    config: Config,
    corpus: Corpus | None,
    rows: int,
    saved: Record | None,
    parent: Record | None,
    platform: str = "cpu",
) -> Config:
    """Each open setting as the run that resumes chose it, else as its parent had it, else for the data.

    `corpus` is None for a user's own encoder, which keeps the plain defaults.
    """
    values: dict[str, Any] = {}
    if parent is not None:
        values |= {name: getattr(parent.config, name) for name in INHERITED}
    if saved is not None:
        values |= {name: getattr(saved.config, name) for name in (*saved.chosen, "precision")}
    config = on_platform(filled(config, values), platform)
    if corpus is not None:
        config = filled(config, {"dim": 128})
        config = filled(config, suited(corpus, rows, config))
    return filled(config, values_of(Config, config) | {"epochs": 10})


def on_platform(config: Given, platform: str) -> Given:
    """With the fastest products that keep the head's accuracy. On a CPU those are float32's."""
    return filled(config, {"precision": "highest" if platform == "cpu" else TUNINGS[config.head].precision})


def filled(config: Given, values: dict[str, Any]) -> Given:
    """With these values for the settings that are still open."""
    return dataclasses.replace(
        config, **{name: _plain(values[name]) for name in left_open(config) if name in values}
    )


def _plain(value: Any) -> Any:
    return type(value).__bases__[1](value) if isinstance(value, Auto) else value


def epoch_factor(dim: int) -> int:
    return 3 if dim < NARROW else 1


def _between(rows: int, anchors: dict[int, float]) -> float:
    """A power law from each count of rows to the next, and level beyond the ends."""
    return float(np.exp(np.interp(np.log(rows), np.log([*anchors]), np.log([*anchors.values()]))))


def schedule(rows: int, config: Config) -> tuple[int, int]:
    """The batch size, and the steps. With a batch size of the user's own, the epochs stay the same."""
    batch = 32 * round(_between(rows, {1000: 32, 10_000: 192, 32_000: 512, 100_000: 512, 250_000: 1024}) / 32)
    steps = _between(rows, {100: 120, 1000: 450, 10_000: 520, 42_000: 560, 100_000: 1400, 10**6: 4900})
    steps *= max(1, rows / 10**6) * _between(rows, {10_000: 1, 32_000: epoch_factor(config.dim)})
    given = batch if isinstance(config.batch_size, Auto) else config.batch_size
    return batch, max(1, round(steps * batches_per_epoch(rows, given) / batches_per_epoch(rows, batch)))


def suited(corpus: Corpus, rows: int, config: Config) -> dict[str, Any]:
    """docs/training.md gives these rules, and how they were chosen."""
    text, small = corpus.kind == "text", rows < SMALL
    few_sparse_rows = small and corpus.kind == "sparse"
    rate = _between(rows, {1000: 0.01, 5000: 0.005 if text else 0.003, 10_000: 0.006, 32_000: 0.02})
    rate = float(f"{rate:.2g}") * {"adam": 1, "adagrad": 5, "sgd": 50}[config.optimizer]
    tuning, wide = TUNINGS[config.head], config.dim >= NARROW
    batch, steps = schedule(rows, config)
    return {
        "batch_size": batch,
        "steps": steps,
        "learning_rate": rate * min(1, 128 / config.dim) * tuning.rate_factor[wide],
        "logit_scale": float(tuning.logit_scale[wide]),
        # The rules for small data were chosen with a Busemann head's rows as they are drawn.
        "init_scale": 1.0 if small and tuning is _BUSEMANN else float(tuning.init_scale),
        "label_smoothing": 0.3 * (few_sparse_rows and config.loss == "softmax" and not config.negatives),
        "feature_dropout": 0.1 if not text else 0.3 if small else 0.2,
        "ngrams": 2 if text else 1,
        "char_ngrams": 4 if text and len(corpus.content.values) < 200 * len(corpus) else 0,
        "max_features": 1_000_000 if rows >= 200_000 else 200_000,
    }
