"""A trained classifier: evaluation and prediction over all classes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from hypdist.data.batches import Dataset, batches, batches_per_epoch
from hypdist.data.tsv import Examples
from hypdist.errors import UsageError, require_positive
from hypdist.losses import cross_entropy, top_k
from hypdist.sharding.layout import round_up
from hypdist.sharding.mesh import make_mesh
from hypdist.training import checkpoints
from hypdist.training.model import Model
from hypdist.training.run_folder import Record, RunFolder
from hypdist.training.step import to_devices, with_auto_axes

Featurize = Callable[[Sequence[str]], Any]
"""Maps texts to a pytree of arrays with one row a text: the encoder's input."""

RANKS = (1, 3, 5)


class Prediction(NamedTuple):
    labels: list[str]
    scores: list[float]
    """Probabilities over all classes, best first."""


def make_dataset(examples: Examples, labels: Sequence[str], featurize: Featurize) -> Dataset:
    """A label that is not among `labels` becomes −1."""
    ids = {label: index for index, label in enumerate(labels)}
    features = featurize(examples.texts)
    for leaf in jax.tree.leaves(features):
        if getattr(leaf, "shape", ())[:1] != (len(examples.texts),):
            raise UsageError(
                f"featurize must return arrays with one row for each of the {len(examples.texts)} texts"
            )
    return Dataset(features, np.array([ids.get(label, -1) for label in examples.labels], np.int32))


def make_model(record: Record, encoder: nnx.Module | None) -> Model:
    return Model(
        record.config, len(record.labels), len(record.vocabulary.terms) if record.vocabulary else 0, encoder
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Classifier:
    """What `train` and `load` return. `model.encoder` and `model.head` are its nnx modules."""

    model: Model
    labels: list[str]
    """The name of each class id."""
    _featurize: Featurize
    _mesh: Mesh
    _batch_size: int

    def predict(self, texts: Sequence[str], top_k: int = 5) -> list[Prediction]:
        """The best `top_k` labels of each text, or all of them if there are fewer."""
        require_positive(top_k=top_k)
        if isinstance(texts, str):
            raise UsageError("predict takes a list of texts; put this one in a list")
        if len(texts) == 0:
            return []
        dataset = Dataset(self._featurize(texts), np.zeros(len(texts), np.int32))
        probabilities, ids = self._rank(dataset, top_k, probabilities=True)
        return [
            Prediction([self.labels[i] for i in row], scores)
            for row, scores in zip(ids.tolist(), probabilities.tolist(), strict=True)
        ]

    def evaluate(self, texts: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
        """p@k and r@k, as fractions. A label that training never saw counts as a miss."""
        if not len(texts) == len(labels) > 0:
            raise UsageError(f"evaluate needs a label for each text, not {len(labels)} for {len(texts)}")
        return self._evaluate(make_dataset(Examples(list(labels), list(texts)), self.labels, self._featurize))

    def _evaluate(self, dataset: Dataset) -> dict[str, float]:
        hits = self._rank(dataset, max(RANKS), probabilities=False)[1] == dataset.labels[:, None]
        recall = {k: float(hits[:, :k].sum() / len(dataset)) for k in RANKS}
        return (
            {f"p@{k}": recall[k] / k for k in RANKS}
            | {f"r@{k}": recall[k] for k in RANKS}
            | {"examples": len(dataset), "unseen_labels": int(np.sum(dataset.labels < 0))}
        )

    def _rank(self, dataset: Dataset, k: int, *, probabilities: bool) -> tuple[np.ndarray, np.ndarray]:
        self.model.eval()
        graph, state = nnx.split(self.model)
        size = round_up(min(self._batch_size, len(dataset)), self._mesh.size)
        steps = range(batches_per_epoch(len(dataset), size))
        with jax.set_mesh(self._mesh):
            rank = functools.partial(_rank_batch, graph, min(k, len(self.labels)), probabilities, state)
            parts = [
                jax.device_get(rank(to_devices(batch).features))
                for batch in batches(dataset, size, size, steps)
            ]
        scores, ids = (np.concatenate(column)[: len(dataset)] for column in zip(*parts, strict=True))
        return scores, ids


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rank_batch(
    graph: nnx.GraphDef, k: int, probabilities: bool, state: nnx.State, features: Any
) -> tuple[Array, Array]:
    model = nnx.merge(graph, state)
    x, _ = model.encode(features)
    scores, ids = top_k(model.head, x, k, model.c())
    if probabilities:  # The best class's loss is minus its log-probability, which fixes the others'.
        loss = cross_entropy(model.head, x, ids[:, 0], model.c(), logit_scale=model.logit_scale)
        scores = jnp.exp(model.logit_scale * (scores - scores[:, :1]) - loss[:, None])
    return scores, ids


def load(
    run_dir: Path | str,
    *,
    mesh: Mesh | None = None,
    encoder: nnx.Module | None = None,
    featurize: Featurize | None = None,
) -> Classifier:
    """The classifier of a run's newest checkpoint, whatever devices it was trained on.

    Args:
        run_dir: the run folder. It is only read.
        mesh: from `make_mesh`. By default the classes are split over all devices.
        encoder, featurize: as given to `train`, if they were. The encoder's weights come from the run.
    """
    folder = RunFolder(run_dir)
    record, step = folder.read(), folder.latest_step()
    if not step:
        raise UsageError(f"{folder.path} has no checkpoint yet; repeat its train command")
    featurize = featurize or record.vocabulary
    if featurize is None or record.own_encoder != (encoder is not None):
        given = ["encoder="] * record.own_encoder + ["featurize="] * (record.vocabulary is None)
        raise UsageError(
            f"open {folder.path} as it was trained: hypdist.load with {' and '.join(given) or 'no encoder'}"
        )
    mesh = with_auto_axes(make_mesh() if mesh is None else mesh)
    with jax.set_mesh(mesh):
        model = make_model(record, encoder)
        like = nnx.state(nnx.Dict(model=model))
        nnx.update(model, checkpoints.restore(folder.checkpoints, step, like, model.head)["model"])
    model.eval()
    return Classifier(model, record.labels, featurize, mesh, record.config.batch_size)
