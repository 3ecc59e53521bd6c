"""An index's files in an export: index.safetensors, with its arrays, and index.json, with its settings."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import Mesh

from hypdist.choices import Json
from hypdist.errors import UsageError
from hypdist.inference.index.host import host_link
from hypdist.inference.index.ranking import Index
from hypdist.inference.index.search import Effort, Lists, Search, faiss
from hypdist.inference.index.tangent import Tangent
from hypdist.model.module import Model
from hypdist.runs.folder import RunFolder

_ARRAYS = "index.safetensors"


@dataclasses.dataclass(frozen=True)
class Built:
    """A new index, as `exports.write` takes it."""

    lists: Lists
    tangent: Tangent
    effort: Effort
    sample: np.ndarray
    summary: dict[str, Json]

    def write(self, folder: Path, weights_sha256: str) -> None:
        settings = {
            "weights_sha256": weights_sha256,
            "effort": self.effort._asdict(),
            "tangent": dataclasses.asdict(self.tangent),
        }
        RunFolder(folder).index.write_text(json.dumps(settings))
        arrays = self.lists._asdict() | {"sample": self.sample}
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _ARRAYS
        )


def read(folder: RunFolder, model: Model, mesh: Mesh) -> Index:
    """The index of an export whose checksums are verified, for the model that was read from it."""
    remedy = "pass --exact or exact=True to do without it"
    try:
        faiss()
    except UsageError as error:
        raise UsageError(f"{folder.path} has an index, and {error}; or {remedy}") from None
    try:
        settings = json.loads(folder.index.read_bytes())
        if settings["weights_sha256"] != folder.checksum():
            raise ValueError("it was made for other weights")
        arrays = safetensors.numpy.load((folder.path / _ARRAYS).read_bytes())
        sample, lists, classes = arrays.pop("sample"), Lists(**arrays), model.head.num_classes
        is_sample_valid = sample.dtype.kind == "i" and 0 <= sample.min() <= sample.max() < classes
        if (len(lists.entries), len(lists.projection)) != (
            classes,
            model.head.dim + 3,
        ) or not is_sample_valid:
            raise ValueError(f"{_ARRAYS} was made for other classes")
        search = Search(lists, Tangent(**settings["tangent"]), host_link(model.head.link))
        effort = Effort(**settings["effort"])
        if not all(isinstance(one, int) and one > 0 for one in effort):
            raise ValueError("its shortlist and probes must be positive whole numbers")
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"cannot read the index of {folder.path} ({error}); export the model again, or {remedy}"
        ) from None
    return Index.of(search, effort, sample, model, mesh)
