"""Answering from an export's shortcut, which hypdist.runs.shortcuts writes. It never imports JAX."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from hypdist.data.rows import Label, Reading
from hypdist.encoders.bag.terms import Analyzer
from hypdist.runs import checksums
from hypdist.runs.migrations import upgraded

_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Logarithm": np.log,
    "Asinh": np.arcsinh,
    "Acosh": lambda a: np.arccosh(np.maximum(a, 1)),
}
_LOGITS = 2**18
"""How many are held at a time."""


class Shortcut:
    def __init__(self, folder: Path) -> None:
        header, features, labels = (
            json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "features", "labels")
        )
        if not (folder / checksums.NAME).is_file():
            raise ValueError(checksums.NAME)
        checksums.verify(folder)
        header = upgraded(header, features)
        files = {
            name: safetensors.numpy.load_file(folder / f"{name}.safetensors")
            for name in ("model", "shortcut")
        }
        if (step := header.get("step")) and step < (header["stopped"] or header["spec"]["schedule"]["steps"]):
            raise ValueError("unfinished")  # The usual way of loading says so.
        with safetensors.safe_open(folder / "shortcut.safetensors", "numpy") as file:
            self._link, self._binary = _LINKS[file.metadata()["link"]], file.metadata()["loss"] == "binary"
        self.reading = Reading(**header["origin"]["reading"])
        self._labels = range(labels["count"]) if isinstance(labels, dict) else labels
        self._analyze = Analyzer(
            **{field.name: features[field.name] for field in dataclasses.fields(Analyzer)}
        )
        self._known = dict(zip(features["terms"], itertools.count())), np.array(features["idf"], np.float32)
        self._embeddings, self._head = files["model"]["encoder.embedding"], files["shortcut"]

    @classmethod
    def of(cls, folder: Path) -> Shortcut | None:
        """None without one, or if anything is amiss: the usual way of loading then says what."""
        try:
            return cls(folder) if (folder / "shortcut.safetensors").is_file() else None
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError):
            return None

    def predict(
        self, texts: Sequence[str], k: int, threshold: float
    ) -> Iterator[tuple[list[Label], list[float]]]:
        (weights, ids), head = self._analyze(texts).weighted(*self._known), self._head
        size = 1 + _LOGITS // len(self._labels)
        for rows in np.split(np.arange(len(texts)), range(size, len(texts), size)):
            sums = weights.sums(ids, self._embeddings, rows)
            lengths = np.linalg.norm(sums, axis=1, keepdims=True)
            products = (sums / np.maximum(lengths, 1e-12)) @ head["space"].T
            products += np.where(lengths > 0, head["time"], head["time_of_empty"])
            for logits in head["scale"] * self._link(products) + head["offset"]:
                best = _best(logits, k)
                if self._binary:
                    scores = np.exp(-np.logaddexp(0, -logits[best]))
                else:
                    scores = (shares := np.exp(logits - logits[best[0]]))[best] / shares.sum()
                kept = scores >= threshold
                yield [self._labels[index] for index in best[kept].tolist()], scores[kept].tolist()


def _best(logits: np.ndarray, k: int) -> np.ndarray:
    """Ties go to the lower id."""
    some = np.flatnonzero(logits >= np.partition(logits, -min(k, len(logits)))[-min(k, len(logits))])
    return some[np.argsort(-logits[some], kind="stable")[:k]]
