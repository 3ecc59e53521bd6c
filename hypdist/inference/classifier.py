"""The classifier that `train` and `load` return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hypdist.choices import FALSE_ACCEPTS, RANKS, Json, Runtime
from hypdist.data import class_texts, values
from hypdist.data.batches import Dataset
from hypdist.data.exclusions import Pairs
from hypdist.data.rows import Label
from hypdist.encoders.custom.code import Featurize, OwnCode
from hypdist.errors import UsageError, mesh_shape, require_fraction, require_positive
from hypdist.inference.answers import Prediction
from hypdist.inference.embedding import embedded
from hypdist.inference.evaluation import Evaluation
from hypdist.inference.exporting import export
from hypdist.inference.loading import Checkpoint, open_run
from hypdist.inference.ranker import Ranker
from hypdist.model.module import Model
from hypdist.sharding import peers
from hypdist.sharding.mesh import make_mesh

Examples = Any
"""A model's input: a NumPy or SciPy matrix, a data frame, or a list with an item for each example.

An item is a text, an image, or the features of one element of a Grain data set.
"""


class Classifier:
    """A trained model, as `train` and `load` give it.

    With several processes, all must make the same calls, and all get the results.
    """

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
        """Finds the most probable labels of each example.

        Args:
            texts: a list of texts. A model of numeric features takes a NumPy or SciPy sparse matrix; one of
                images takes paths, Pillow images or arrays of uint8; and one of a Grain data set a list of
                its elements' features.
            top_k: how many labels to give for each.
            threshold: of those, give only the ones with at least this probability.
            exclude: for each example, labels to leave out, in any form that `evaluate` takes.

        Returns:
            For each example its `labels` and their `scores`, best first; with a rule, its `decision` too.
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
        k: int | Sequence[int] = RANKS,
        threshold: float | None = None,
    ) -> dict[str, float]:
        """Measures the model on labelled examples, as `hypdist eval` does.

        Args:
            texts: as for `predict`.
            labels: for each example a label, or a list of them that may be padded with −1. Or a matrix of 0
                and 1, dense or sparse, with a column for each of `self.labels`.
            exclude: for each example, labels to leave out of its ranking, in any of those forms.
            open_set: measure retrieval and verification among the examples' embeddings, and rank no classes.
            far: the false accept rates at which an open set's verification is measured.
            k: the ranks of precision, recall and nDCG.
            threshold: F1 counts the labels that score at least this. By default it counts each example's best
                label, or for a model of several labels an example those that score at least 0.5.

        Returns:
            The metrics by name, such as "p@1" and "r@5".
        """
        lists = self._label_lists(texts, labels)
        if not open_set:
            evaluation = Evaluation(self._ranker, [k] if isinstance(k, int) else k, threshold)
            for dataset in self._datasets(texts, lists, exclude):
                evaluation.add(dataset)
            return evaluation.result()
        given = {"exclude": exclude is not None, "k": k is not RANKS, "threshold": threshold is not None}
        if unused := [name for name, is_given in given.items() if is_given]:
            raise UsageError(f"an open set ranks no classes, so {unused[0]} has no effect; leave it out")
        from hypdist.inference.open_set import evaluate

        return evaluate(self._ranker, self._datasets(texts, lists, None), far)

    def calibrate(
        self,
        texts: Examples,
        labels: Sequence[object],
        *,
        target_precision: float | None = None,
        back_off: bool = False,
    ) -> dict[str, Json]:
        """Fits the scores, and a decision rule, as `hypdist calibrate` does. `export` keeps them.

        Args:
            texts: as for `predict`, and not seen in training.
            labels: as for `evaluate`.
            target_precision: the share of the decisions that must be right. None means 0.95 with `back_off`,
                and otherwise no decisions.
            back_off: where no class is sure enough, decide on the deepest ancestor that is.

        Returns:
            What `hypdist calibrate --json` prints.
        """
        from hypdist.inference.deciding import calibrated

        datasets = list(self._datasets(texts, self._label_lists(texts, labels), None))
        result = calibrated(self._ranker, datasets, target_precision, back_off)
        result.require_target()
        self._ranker = result.ranker
        return result.summary

    def _label_lists(self, texts: Examples, labels: Sequence[object]) -> list[list[Label]]:
        count, given = values.count(texts), values.count(labels)
        if count != given or count == 0:
            raise UsageError(f"this needs a label for each text, not {given} for {count}")
        return values.label_lists(labels, self._ranker.record.classes)

    def embed(self, texts: Examples, *, tangent: bool = False) -> np.ndarray:
        """Maps examples to the points that the head scores.

        Args:
            texts: as for `predict`.
            tangent: give the vector at the origin that leads to each point, and not the point itself. A
                Euclidean head gives its input either way: of length 1 for the cosine head.

        Returns:
            The points (examples, head.in_dim), or the tangent vectors (examples, head.dim).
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
        return Pairs.of(values.label_lists(exclude, classes)).applied(
            datasets, classes, self._ranker.inputs.reading
        )

    def add_classes(self, texts: Mapping[Label, str]) -> None:
        """Adds classes without training, each placed by its text. `export` keeps them.

        Args:
            texts: each new label's text, such as its name.
        """
        with peers.fail_together():
            ranker = self._ranker
            checked = class_texts.checked(
                texts.items(), ranker.record.classes, ranker.inputs.reading, "add_classes"
            )
            self._ranker = ranker.with_classes(checked)

    def export(
        self,
        out: Path | str,
        *,
        to: Runtime | None = None,
        top_k: int = 5,
        index: bool = False,
        queries: Examples | None = None,
    ) -> None:
        """Writes the model into a new or empty folder, which `load` opens without Orbax.

        Args:
            out: the folder.
            to: "onnx" or "stablehlo", to write a program for that runtime instead.
            top_k: how many classes such a program gives.
            index: add an index, with which a prediction scores only a shortlist of the classes. If it cannot
                reach its target recall, there is a warning and the export has none.
            queries: examples, as for `predict`, to tune and measure the index on. None makes them up.
        """
        datasets = None if queries is None else self._datasets(queries, [[]] * values.count(queries), None)
        export(self._ranker, out, to, top_k, index, datasets)


def load(
    run_dir: Path | str,
    *,
    mesh: Mesh | str | None = None,
    encoder: nnx.Module | None = None,
    featurize: Featurize | None = None,
    checkpoint: Checkpoint = "latest",
    exact: bool = False,
) -> Classifier:
    """The classifier of a run or an export, whatever devices it was trained on.

    Args:
        run_dir: the folder. It is only read.
        mesh: from `make_mesh`, or a shape such as "2x4". By default the classes are split over all devices.
        encoder: as given to `train`, if it was. Its weights come from the run.
        featurize: as given to `train`, if it was.
        checkpoint: "latest", "best", or a step.
        exact: score every class, even if the export has an index.

    Returns:
        The classifier, with `predict`, `evaluate`, `calibrate`, `embed`, `add_classes` and `export`.

    Example:
        >>> from pathlib import Path
        >>> import hypdist
        >>> _ = Path("pets.tsv").write_text("label\\ttext\\ncat\\tit purrs\\ndog\\tit barks\\n")
        >>> config = hypdist.Config(train="pets.tsv", out="runs/pets", dim=4, steps=20, mesh="1x1")
        >>> _ = hypdist.train(config)
        >>> classifier = hypdist.load("runs/pets")
        >>> classifier.evaluate(["purrs"], ["cat"])["p@1"]
        1.0
    """
    own = OwnCode(encoder, featurize)
    if isinstance(mesh, str):
        mesh = make_mesh(*mesh_shape(mesh))
    elif not isinstance(mesh, Mesh | None):
        raise UsageError(f'mesh must come from make_mesh, or be a shape such as "2x4", not {mesh!r:.60}')
    with peers.fail_together():
        mesh = make_mesh() if mesh is None else mesh
        return Classifier(open_run(run_dir, mesh, own, checkpoint, exact=exact))
