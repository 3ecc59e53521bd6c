"""Values for the settings that the user left open."""

from __future__ import annotations

import bisect
import dataclasses
from typing import Any

from hypdist.data.columns import SMALL
from hypdist.data.corpus import Corpus
from hypdist.training.config import Auto, Config, values_of
from hypdist.training.record import Record

INHERITED = ("head", "dim", "ngrams", "char_ngrams", "logit_scale")
"""What a run takes over from the one that it starts from."""


def left_open(config: Config) -> list[str]:
    names = [name for name, value in values_of(Config, config).items() if isinstance(value, Auto)]
    return names + ["epochs"] * (config.epochs is None and config.steps is None)


def resolve(
    config: Config, corpus: Corpus | None, rows: int, saved: Record | None, parent: Record | None
) -> Config:
    """Each open setting as the run that resumes chose it, else as its parent had it, else for the data.

    `corpus` is None for a user's own encoder, which keeps the plain defaults.
    """
    values = {"epochs": 10} | ({} if corpus is None else suited(corpus, rows, config))
    if parent is not None:
        values |= {name: getattr(parent.config, name) for name in INHERITED}
    if saved is not None:
        values |= {name: getattr(saved.config, name) for name in saved.chosen}
    resolved = {name: values.get(name, getattr(config, name)) for name in left_open(config)}
    return dataclasses.replace(config, **{name: _plain(value) for name, value in resolved.items()})


def _plain(value: Any) -> Any:
    return type(value).__bases__[1](value) if isinstance(value, Auto) else value


def suited(corpus: Corpus, rows: int, config: Config) -> dict[str, Any]:
    """docs/training.md gives these rules, and how they were chosen."""
    size = bisect.bisect([2_000, SMALL, 200_000], rows)
    text, small = corpus.kind == "text", rows < SMALL
    few_sparse_rows = small and corpus.kind == "sparse"
    rate = (0.01, 0.004 if text else 0.003, 0.02, 0.02)[size]
    return {
        "dim": 128,
        "batch_size": (32, 128, 512, 1024)[size],
        "epochs": (30, 10, 8, 5)[size],
        "learning_rate": rate * {"adam": 1, "adagrad": 5, "sgd": 50}[config.optimizer],
        "logit_scale": 3.0,
        "label_smoothing": 0.3 * (few_sparse_rows and config.loss == "softmax" and not config.negatives),
        "feature_dropout": 0.1 if not text else 0.3 if small else 0.2,
        "ngrams": 2 if text else 1,
        "char_ngrams": 4 if text and len(corpus.content.values) < 200 * len(corpus) else 0,
        "max_features": 1_000_000 if size == 3 else 200_000,
    }
