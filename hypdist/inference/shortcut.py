"""Predicting with NumPy alone, which saves the time that JAX takes to start. This never imports JAX.

The export of a small bag-of-words model has a "shortcut" for this: shortcut.safetensors, its head in a form
that NumPy can score. hypdist.runs.shortcuts writes it.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from hypdist.choices import Json
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Reading
from hypdist.encoders.bag.terms import Analyzer, are_words, familiarity
from hypdist.inference.answers import Answerer, Prediction, Ranked
from hypdist.inference.links import LINKS
from hypdist.inference.rescoring import RESCORED, Rescorer
from hypdist.model.scores import Calibration, Sigmoid, Softmax, unlikely
from hypdist.runs import checksums
from hypdist.runs.migrations import upgraded

_LOGITS = 2**18
"""About how many logits are held at a time."""


class Shortcut:
    """An export that predicts with NumPy. Open it with `of`, which catches the constructor's errors."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        header, features, labels = map(self._json, ("config", "features", "labels"))
        if not (folder / checksums.NAME).is_file():
            raise ValueError(checksums.NAME)  # The files cannot be verified.
        checksums.verify(folder)
        header = upgraded(header, features)
        files = {
            name: safetensors.numpy.load_file(folder / f"{name}.safetensors")
            for name in ("model", "shortcut")
        }
        if step := header.get("step"):
            last_step = header["stopped"] or header["spec"]["schedule"]["steps"]
            if step < last_step:
                raise ValueError("unfinished")  # Left to `loading.open_run`, which warns of it.
        self.reading = Reading(**header["origin"]["reading"])
        self._has_texts = header.get("class_texts")
        labels = range(labels["count"]) if isinstance(labels, dict) else labels
        with safetensors.safe_open(folder / "shortcut.safetensors", "numpy") as file:
            self._link = LINKS[file.metadata()["link"]]
            raw = Sigmoid(unlikely(len(labels))) if file.metadata()["loss"] == "binary" else Softmax()
        # The file's offsets include the binary loss's bias. Score maps take logits without it.
        self._bias = raw.bias if isinstance(raw, Sigmoid) else 0.0
        calibration = hierarchy = None
        if (folder / "calibration.json").exists():
            calibration = Calibration.from_json(self._json("calibration"))
        if calibration and calibration.rule and calibration.rule.back_off:
            hierarchy = Hierarchy.of(self._json("hierarchy")).direct()
        self.answerer = Answerer(labels, calibration or raw, hierarchy)
        # Only a decision rule asks which terms are words, so without one they are not worked out.
        self._is_word = (
            are_words(features["terms"]) if self.answerer.rule else np.ones(len(features["terms"]), bool)
        )
        self._analyze = Analyzer(
            **{field.name: features[field.name] for field in dataclasses.fields(Analyzer)}
        )
        self._term_ids = dict(zip(features["terms"], itertools.count()))
        self._idf = np.array(features["idf"], np.float32)
        self._embeddings, self._head = files["model"]["encoder.embedding"], files["shortcut"]
        self._rescorer = None
        if (factors := files["model"].get("class_terms.factors")) is not None:
            table = [files["model"][f"class_terms.{name}"] for name in ("ids", "weights", "sizes")]
            self._rescorer = Rescorer.of_arrays(table, factors, len(self._idf))

    @classmethod
    def of(cls, folder: Path) -> Shortcut | None:
        """The folder's shortcut, or None if it has none or it cannot be used.

        The caller then loads the model with JAX, which reports whatever is wrong with the folder.
        """
        try:
            return cls(folder) if (folder / "shortcut.safetensors").is_file() else None
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError):
            return None

    def _json(self, name: str) -> Json:
        return json.loads((self._folder / f"{name}.json").read_bytes())

    def class_texts(self) -> Sequence[str] | None:
        return self._json("texts") if self._has_texts else None

    def predict(self, texts: Sequence[str], k: int, threshold: float) -> Iterator[Prediction]:
        weights, ids = self._analyze.weighted(texts, self._term_ids, self._idf)
        size, depth = 1 + _LOGITS // len(self.answerer.labels), self.answerer.depth(k)
        sharpness = self.answerer.score_map.sharpness
        for rows in np.split(np.arange(len(texts)), range(size, len(texts), size)):
            logits = sharpness * self._logits(weights.sums(ids, self._embeddings, rows))
            best = np.stack([best_ids(row, max(depth, RESCORED)) for row in logits])
            peak = logits.max(axis=1, keepdims=True)
            log_mass = np.log(np.exp(logits - peak).sum(axis=1, keepdims=True))
            log_p = np.take_along_axis(logits, best, axis=1) - peak - log_mass
            known = familiarity(self._is_word, Ragged(ids, weights.starts), rows)
            ranked = Ranked(log_p, best, peak + log_mass, known, np.zeros(len(rows), bool))
            if self._rescorer:
                ranked = self._rescorer(ranked, sharpness, weights, ids, rows)
            yield from self.answerer.predictions(ranked.first(depth), k, threshold)

    def _logits(self, sums: np.ndarray) -> np.ndarray:
        """scale · link(u · space + time) + offset, where u is the direction of a row's summed embeddings.

        `space`, `time`, `scale` and `offset` are the file's arrays: the terms of each class's `Planes`.
        A text with no known term has no direction. It lies at the origin, and takes `time_of_empty`.
        """
        head, lengths = self._head, np.linalg.norm(sums, axis=1, keepdims=True)
        products = (sums / np.maximum(lengths, 1e-12)) @ head["space"].T
        products += np.where(lengths > 0, head["time"], head["time_of_empty"])
        return head["scale"] * self._link(products) + (head["offset"] - self._bias)


def best_ids(logits: np.ndarray, k: int) -> np.ndarray:
    """The ids of one row's k highest logits, best first. Ties go to the lower id."""
    some = np.flatnonzero(logits >= np.partition(logits, -min(k, len(logits)))[-min(k, len(logits))])
    return some[np.argsort(-logits[some], kind="stable")[:k]]
