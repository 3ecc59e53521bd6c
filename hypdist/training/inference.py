"""A trained classifier: evaluation and prediction over all classes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hypdist.data.batches import Dataset
from hypdist.data.cache import Cache
from hypdist.data.elements import as_labels
from hypdist.data.features import Packed, power_of_two
from hypdist.data.rows import Label
from hypdist.errors import UsageError, require_positive
from hypdist.losses import cross_entropy, top_k
from hypdist.sharding.layout import round_up
from hypdist.sharding.mesh import make_mesh, with_auto_axes
from hypdist.sharding.processes import Share, on_leader, to_devices
from hypdist.training import bags, exports
from hypdist.training.inputs import Featurize, Inputs
from hypdist.training.metrics import RANKS, Metrics
from hypdist.training.model import Model
from hypdist.training.record import Record
from hypdist.training.run_folder import RunFolder
from hypdist.training.state import Blueprint

Checkpoint = Literal["latest", "best"] | int


class Prediction(NamedTuple):
    labels: list[Label]
    scores: list[float]
    """Probabilities, best first: over all classes, or after the binary loss each label's own."""


@dataclasses.dataclass(frozen=True, repr=False)
class Classifier:
    """What `train` and `load` return. `model.encoder` and `model.head` are its nnx modules.

    With several processes, all must make the same calls, and all get the results.
    """

    model: Model
    _record: Record
    _inputs: Inputs
    _mesh: Mesh

    @property
    def labels(self) -> Sequence[Label]:
        """The name of each class id."""
        return self._record.classes.labels

    def predict(self, texts: Any, top_k: int = 5) -> list[Prediction]:
        """The best `top_k` labels of each text, or all of them if there are fewer.

        A model of numeric features takes a NumPy or SciPy sparse matrix, and one that was trained on a Grain
        data set a list of its elements' features.
        """
        require_positive(top_k=top_k)
        count = _count(texts)
        return list(self._predict(self._inputs.of_values(texts, [[]] * count), top_k)) if count else []

    def evaluate(self, texts: Any, labels: Sequence[Any]) -> dict[str, float]:
        """The metrics of `hypdist eval`. Each entry of `labels` is a label, or a list of them."""
        if not _count(texts) == len(labels) > 0:
            raise UsageError(f"evaluate needs a label for each text, not {len(labels)} for {_count(texts)}")
        return self._evaluate(self._inputs.of_values(texts, list(map(as_labels, labels))))

    def export(self, out: Path | str) -> None:
        """Writes the model into a new local folder, which `load` opens without Orbax."""
        with jax.set_mesh(self._mesh):
            exports.write(Path(out), self._record, self.model)

    def _predict(self, datasets: Iterable[Dataset], k: int) -> Iterator[Prediction]:
        for dataset in datasets:
            for _, scores, ids in self._rank(dataset, k, probabilities=True):
                for row, probabilities in zip(ids.tolist(), scores.tolist(), strict=True):
                    yield Prediction([self.labels[i] for i in row], probabilities)

    def _evaluate(self, datasets: Iterable[Dataset]) -> dict[str, float]:
        metrics = Metrics(self._record.classes, self._record.hierarchy)
        for dataset in map(Dataset.labelled, datasets):
            metrics.skip(dataset.unlabelled)
            for rows, _, ids in self._rank(dataset, max(RANKS), probabilities=False):
                metrics.add(dataset, rows, ids)
        return metrics.result()

    def _rank(self, dataset: Dataset, k: int, *, probabilities: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """Each batch's rows, scores and class ids."""
        for rows, arguments in self._batches(dataset, k, probabilities):
            with jax.set_mesh(self._mesh):
                scores, ids = jax.device_get(_rank_batch(*arguments))
            yield rows, scores[: len(rows)], ids[: len(rows)]

    def _trace_evaluation(self, dataset: Dataset) -> jax.stages.Traced:
        """The program that `_evaluate` runs on it."""
        return _rank_batch.trace(*next(self._batches(dataset.labelled(), max(RANKS), False))[1])

    def _batches(self, dataset: Dataset, k: int, probabilities: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Each batch's rows, and its arguments for `_rank_batch`."""
        self.model.eval()
        graph, state = nnx.split(self.model)
        share, k = Share.on(self._mesh), min(k, len(self.labels))
        most = max(self._record.config.batch_size, 1 if self._record.own_encoder else 256)
        size = round_up(min(most, power_of_two(len(dataset))), share.devices)
        count = len(dataset)
        batches = [
            dataset.rows(np.arange(start, min(start + size, count))) for start in range(0, count, size)
        ]
        store = dataset.features.for_batches(batches) if batches else dataset.features
        for rows in batches:
            with jax.set_mesh(self._mesh):
                features = to_devices(self._mesh, store.read(rows, size, share))
            yield rows, (graph, k, probabilities, state, features)


def _count(texts: Any) -> int:
    if isinstance(texts, str):
        raise UsageError("expected a list of texts; put this one in a list")
    return texts.shape[0] if hasattr(texts, "shape") else len(texts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rank_batch(
    graph: nnx.GraphDef, k: int, probabilities: bool, state: nnx.State, features: Any
) -> tuple[Array, Array]:
    model = nnx.merge(graph, state)
    if isinstance(features, Packed) and model.encoder.class_axis:
        h = bags.sums(model.encoder, model.encoder.weighted(features), len(features.lengths))
    else:
        h = model.encoder(features)
    x, _, _ = model.lifted(h)
    scores, ids = top_k(model.head, x, k, model.c())
    if probabilities and model.logit_bias is not None:
        scores = jax.nn.sigmoid(model.logit_scale * scores + model.logit_bias)
    elif probabilities:  # The best class's loss is minus its log-probability, which fixes the others'.
        loss = cross_entropy(
            model.head, x, ids[:, 0], model.c(), logit_scale=model.logit_scale, implementation="xla"
        )
        scores = jnp.exp(model.logit_scale * (scores - scores[:, :1]) - loss[:, None])
    return jax.lax.with_sharding_constraint((scores, ids), P())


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
    folder = RunFolder(run_dir)
    record = folder.read()
    if record.own_encoder != (encoder is not None) or (record.own_featurize and featurize is None):
        given = ["encoder="] * record.own_encoder + ["featurize="] * record.own_featurize
        raise UsageError(
            f"open {folder.path} as it was trained: hypdist.load with {' and '.join(given) or 'no encoder'}"
        )
    return _open(folder, record, make_mesh() if mesh is None else mesh, encoder, featurize, checkpoint)


def load_head(run_dir: Path | str, *, mesh: Mesh, checkpoint: Checkpoint) -> Classifier:
    """`load` with an empty encoder. It cannot predict, but needs none of the user's code."""
    folder = RunFolder(run_dir)
    return _open(folder, folder.read(), mesh, nnx.Module(), None, checkpoint)


def _open(
    folder: RunFolder,
    record: Record,
    mesh: Mesh,
    encoder: nnx.Module | None,
    featurize: Featurize | None,
    checkpoint: Checkpoint,
) -> Classifier:
    mesh = with_auto_axes(mesh)
    with jax.set_mesh(mesh):
        blueprint = Blueprint(record, mesh, encoder, training=False)
        exported = folder.weights.exists()
        state = exports.read(folder, blueprint) if exported else _restore(folder, blueprint, checkpoint)
    inputs = Inputs(record.classes, record.featurizer, featurize, record.packed, Cache())
    return Classifier(blueprint.model(state), record, inputs, mesh)


def _restore(folder: RunFolder, blueprint: Blueprint, checkpoint: Checkpoint) -> nnx.State:
    from hypdist.training import checkpoints  # An export opens without Orbax.

    steps, best = on_leader(lambda: (folder.steps(), checkpoint == "best" and folder.best_step()))
    if not steps:
        raise UsageError(f"{folder.path} has no checkpoint yet; repeat its train command")
    step = steps[-1] if checkpoint == "latest" else best or checkpoint
    if step not in steps:
        raise UsageError(
            f"{folder.path} has no checkpoint {checkpoint!r}; choose latest, best or one of {steps}"
        )
    try:
        return checkpoints.restore(folder, int(step), blueprint)
    except checkpoints.DamagedError as error:
        others = [other for other in steps if other != step]
        raise UsageError(f"{error}" + (f"; try --checkpoint {others[-1]}" if others else "")) from None
