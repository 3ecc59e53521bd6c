"""A pretrained model's files, from a folder or the Hugging Face Hub. Only JSON and safetensors are read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from hypdist.choices import Json
from hypdist.errors import UsageError, require_extra

DESCRIPTIONS = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json"),
)
_WEIGHTS = "model.safetensors"

Weights = Iterator[tuple[str, np.ndarray]]
"""By their paths in our network, one at a time."""


@functools.cache
def _downloaded(name: str, patterns: tuple[str, ...]) -> Path:
    hub = require_extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors have no common base, and those of its HTTP client come through.
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"cannot fetch the model {name}: {cause}") from None


def folder_of(source: str, *patterns: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise UsageError(f"the encoder {source} is no folder, Hugging Face name or module:factory")
    return _downloaded(source, patterns)


def read_json(path: Path, absent: Json = None) -> Json:
    if absent is not None and not path.exists():
        return absent
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


@dataclasses.dataclass(frozen=True)
class Tensors:
    path: Path
    file: Any
    names: Mapping[str, str]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise UsageError(f"{self.path} lacks {name}")
        return self.file.get_tensor(self.names[name]).astype(np.float32)

    def module(self, ours: str, parts: Sequence[str]) -> Weights:
        """A norm, or linear maps side by side."""
        weight, bias = (
            np.concatenate([self[f"{name}.{end}"] for name in parts]) for end in ("weight", "bias")
        )
        yield (
            (f"{ours}.scale", weight)
            if weight.ndim == 1
            else (f"{ours}.kernel", weight.reshape(len(bias), -1).T)
        )
        yield f"{ours}.bias", bias

    def layers(self, count: int, modules: Mapping[str, Sequence[str]]) -> Weights:
        for index in range(count):
            for ours, theirs in modules.items():
                yield from self.module(f"layers.{index}.{ours}", [f"layer.{index}.{name}" for name in theirs])


@contextlib.contextmanager
def tensors(source: str) -> Iterator[Tensors]:
    if not (path := folder_of(source, _WEIGHTS) / _WEIGHTS).exists():
        raise UsageError(
            f"{source} has no {_WEIGHTS}; other files of weights are pickles, and are never opened"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield Tensors(path, file, {_plain(name): name for name in file.keys()})  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _plain(name: str) -> str:
    """Without the prefixes of a model that has a head, and with today's names for a norm's parameters."""
    name = re.sub(r"^((\w*bert\w*|vit|dinov2)\.)?((encoder|transformer)\.)?", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
