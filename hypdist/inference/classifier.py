"""The classifier that `train` and `load` return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hypdist.choices import FALSE_ACCEPTS, Runtime
from hypdist.data import class_texts, values
from hypdist.data.batches import Dataset
from hypdist.data.exclusions import Pairs
from hypdist.data.rows import Label
from hypdist.encoders.custom.code import Featurize, OwnCode
from hypdist.errors import UsageError, require_fraction, require_positive
from hypdist.inference.embedding import embedded
from hypdist.inference.loading import Checkpoint, open_run
from hypdist.inference.ranker import Prediction, Ranker
from hypdist.model.module import Model
from hypdist.runs import exports
from hypdist.sharding import peers
from hypdist.sharding.mesh import make_mesh

Examples = Any
"""A list of texts, images or a Grain data set's features; or a NumPy or SciPy matrix, or a data frame."""


class Classifier:
    """With several processes, all must make the same calls, and all get the results."""

    def __init__(self, ranker: Ranker) -> None:
        self._ranker = ranker

    @property
    def model(self) -> Model:
        """`model.encoder` and `model.head` are nnx modules."""
        return self._ranker.model

    @property
    def labels(self) -> Sequence[Label]:
        """The name of each class id."""
        return self._ranker.record.classes.labels

    def predict(
        self,
        texts: Examples,
        top_k: int = 5,
        *,
        threshold: float = 0.0,
        exclude: Sequence[object] | None = None,
    ) -> list[Prediction]:
        """The best `top_k` labels of each text, of those whose probability is at least `threshold`.

        A model of numeric features takes a NumPy or SciPy sparse matrix; one of images takes paths, Pillow
        images or arrays of uint8; and one of a Grain data set a list of its elements' features. `exclude` has
        labels that each text leaves out, in any form that `evaluate` takes.
        """
        require_positive(top_k=top_k)
        require_fraction(threshold=threshold)
        if not (count := values.count(texts)):
            return []
        return list(self._ranker.predict(self._datasets(texts, [[]] * count, exclude), top_k, threshold))

    def evaluate(
        self,
        texts: Examples,
        labels: Sequence[object],
        *,
        exclude: Sequence[object] | None = None,
        open_set: bool = False,
        far: Sequence[float] = FALSE_ACCEPTS,
    ) -> dict[str, float]:
        """The metrics of `hypdist eval`: with `open_set`, retrieval, and verification at the rates `far`.

        Each entry of `labels` is a label, or a list of them that may be filled up with −1. It may also be a
        matrix of 0 and 1, dense or sparse, with a column for each of `self.labels`.
        """
        if not (count := values.count(texts)) == (given := values.count(labels)) > 0:
            raise UsageError(f"evaluate needs a label for each text, not {given} for {count}")
        lists = values.label_lists(labels, self._ranker.record.classes)
        if not open_set:
            return self._ranker.evaluate(self._datasets(texts, lists, exclude))
        if exclude is not None:
            raise UsageError("an open set ranks no classes, so exclude has no effect; leave it out")
        from hypdist.inference.open_set import evaluate

        return evaluate(self._ranker, self._datasets(texts, lists, None), far)

    def embed(self, texts: Examples, *, tangent: bool = False) -> np.ndarray:
        """Each example's point on the head's manifold, or the `tangent` vector (dim) that leads to it.

        A Euclidean head gives its input either way: of length 1 for the cosine head.
        """
        if not (count := values.count(texts)):
            return np.empty((0, self.model.head.dim if tangent else self.model.head.in_dim), np.float32)
        datasets = self._datasets(texts, [[]] * count, None)
        return np.concatenate([part for one in datasets for part in embedded(self._ranker, one, tangent)])

    def _datasets(
        self, texts: Examples, labels: Sequence[list[Label]], exclude: Sequence[object] | None
    ) -> Iterator[Dataset]:
        datasets, classes = self._ranker.inputs.of_values(texts, labels), self._ranker.record.classes
        if exclude is None:
            return datasets
        if values.count(exclude) != len(labels):
            raise UsageError(
                f"exclude needs an entry for each text, not {values.count(exclude)} for {len(labels)}"
            )
        return Pairs.of(values.label_lists(exclude, classes)).applied(datasets, classes)

    def add_classes(self, texts: Mapping[Label, str]) -> None:
        """Adds a class for each new label, placed by its text, with no training. `export` keeps them."""
        with peers.together():
            self._ranker = self._ranker.with_classes(class_texts.checked(texts.items(), "add_classes"))

    def export(self, out: Path | str, *, to: Runtime | None = None, top_k: int = 5) -> None:
        """Writes the model into a new or empty folder, which `load` opens without Orbax.

        With `to`, "onnx" or "stablehlo", it writes a program for that runtime, which gives the `top_k` best.
        """
        with peers.together():
            if to is not None:
                from hypdist.inference.portable import export

                return export(self._ranker, out, to, top_k)
            with jax.set_mesh(self._ranker.mesh):
                exports.write(out, self._ranker.record, self.model)


def load(
    run_dir: Path | str,
    *,
    mesh: Mesh | None = None,
    encoder: nnx.Module | None = None,
    featurize: Featurize | None = None,
    checkpoint: Checkpoint = "latest",
) -> Classifier:
    """The classifier of a run or an export, whatever devices it was trained on.

    Args:
        run_dir: the folder. It is only read.
        mesh: from `make_mesh`. By default the classes are split over all devices.
        encoder, featurize: as given to `train`, if they were. The encoder's weights come from the run.
        checkpoint: "latest", "best", or a step.
    """
    own = OwnCode(encoder, featurize)
    with peers.together():
        return Classifier(open_run(run_dir, make_mesh() if mesh is None else mesh, own, checkpoint))
