"""A model's weights, read from one safetensors file or from its shards."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from hypdist.encoders.pretrained import hub
from hypdist.encoders.pretrained.files import ConfigFile
from hypdist.errors import UsageError

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

Weights = Iterator[tuple[str, np.ndarray]]
"""Arrays, one at a time, each with the dotted path of its parameter in our network."""


@dataclasses.dataclass(frozen=True)
class Tensors:
    path: Path
    """The file of weights, or the index of its shards."""
    places: Mapping[str, tuple[Any, str]]
    """For each tensor's name as `_plain` simplifies it: the open file, and the name that it has there."""

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.places:
            raise UsageError(f"{self.path} lacks {name}")
        file, stored = self.places[name]
        if (dtype := file.get_slice(stored).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
            raise UsageError(f"{self.path} has {name} as {dtype}, and hypdist reads no quantised weights")
        return file.get_tensor(stored).astype(np.float32)

    def module(self, ours: str, parts: Sequence[str], biased: bool = True) -> Weights:
        """The weights of our module `ours`, from the model's modules that `parts` names.

        That is one norm, or linear maps whose outputs we join, such as the query, the key and the value.
        """
        weight = np.concatenate([self[f"{name}.weight"] for name in parts])
        if weight.ndim == 1:
            yield f"{ours}.scale", weight
        else:
            yield f"{ours}.kernel", weight.reshape(len(weight), -1).T
        if biased:
            yield f"{ours}.bias", np.concatenate([self[f"{name}.bias"] for name in parts])

    def layer(self, index: int, modules: Mapping[str, Sequence[str]], unbiased: Collection[str]) -> Weights:
        """`modules` gives the model's names for each of ours."""
        for ours, theirs in modules.items():
            parts = [f"layer.{index}.{name}" for name in theirs]
            yield from self.module(f"layers.{index}.{ours}", parts, ours not in unbiased)


@contextlib.contextmanager
def opened(source: str) -> Iterator[Tensors]:
    main, paths = _files(source)
    places: dict[str, tuple[Any, str]] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, "numpy"))
            except (OSError, safetensors.SafetensorError) as error:
                raise UsageError(f"cannot read {path}: {error}") from None
            places |= {_plain(name): (file, name) for name in file.keys()}  # noqa: SIM118
        yield Tensors(main, places)


def _files(source: str) -> tuple[Path, list[Path]]:
    """The file that stands for all the weights, and those that hold them."""
    folder = hub.folder_of(source, WHOLE, INDEX)
    if (folder / WHOLE).exists():
        return folder / WHOLE, [folder / WHOLE]
    if not (folder / INDEX).exists():
        raise UsageError(
            f"{source} has neither {WHOLE} nor {INDEX}; PyTorch's own files of weights are pickles, "
            "and are never opened"
        )
    index = ConfigFile.read(folder / INDEX)
    if not isinstance(index["weight_map"], dict):
        index.refuse("weight_map", "it must give each tensor's file")
    shards = sorted({str(name) for name in index["weight_map"].values()})
    for name in shards:
        if not re.fullmatch(r"[\w.-]+\.safetensors", name):
            raise UsageError(f"{index.path} names {name!r}, which is not a safetensors file beside it")
    folder = hub.folder_of(source, *shards)
    return index.path, [folder / name for name in shards]


def _plain(name: str) -> str:
    """Without the prefixes of a model that has a head, and with one spelling of layers and of norms."""
    name = re.sub(r"^((\w*bert\w*|mpnet|model|vit|dinov2)\.)?((encoder|transformer)\.)?", "", name)
    name = re.sub(r"^layers\.", "layer.", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
