"""The trainer, top to bottom."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from hypdist.data.batches import Batch, batches, batches_per_epoch
from hypdist.data.features import Vocabulary
from hypdist.data.tsv import Examples, read_examples
from hypdist.errors import DivergedError, UsageError
from hypdist.sharding.layout import round_up
from hypdist.training import checkpoints
from hypdist.training.config import Config
from hypdist.training.inference import Classifier, Featurize, make_dataset, make_model
from hypdist.training.logs import Logs, console
from hypdist.training.run_folder import Record, RunFolder
from hypdist.training.step import Stepper, with_auto_axes


def train(
    config: Config, *, encoder: nnx.Module | None = None, featurize: Featurize | None = None
) -> Classifier:
    """Trains a classifier into the folder `config.out`, or resumes the run that is there.

    Args:
        config: the data, the model and the schedule.
        encoder: any nnx module that maps a batch of features to (batch, config.dim). A copy of it is
            trained. The default sums feature embeddings.
        featurize: maps a list of texts to the encoder's input, a pytree of arrays with a row for each
            text. The default gives (ids, weights), each (batch, width), with ids below `config.max_features`.

    Raises:
        ValueError: for bad input, before the folder is touched.
        FloatingPointError: if the loss or a weight stops being finite. The last good checkpoint stays.
    """
    config.check()
    if featurize is not None and encoder is None:
        raise UsageError("featurize needs an encoder that takes its features; pass encoder= too")
    mesh = with_auto_axes(config.make_mesh())
    examples = read_examples(config.train)
    held_out = None if config.valid is None else read_examples(config.valid)
    folder = RunFolder(config.out)
    vocabulary = _vocabulary(config, examples, folder) if featurize is None else None
    record = _record(config, examples, vocabulary, own_encoder=encoder is not None)
    start = folder.resume_step(record)
    featurize = featurize or record.vocabulary
    assert featurize is not None
    data = make_dataset(examples, record.labels, featurize)
    valid = None if held_out is None else make_dataset(held_out, record.labels, featurize)
    batch_size = min(config.batch_size, len(data))
    padded_size = round_up(batch_size, mesh.size)

    with jax.set_mesh(mesh):
        stepper = Stepper(make_model(record, encoder), config, record.total_steps)
        if start:
            stepper.state = checkpoints.restore(folder.checkpoints, start, stepper.state, stepper.model.head)

        def classifier() -> Classifier:
            return Classifier(stepper.model, record.labels, featurize, mesh, batch_size)

        if start == record.total_steps:
            console().print(f"{folder.path} has finished its {start} steps")
            return classifier()
        stepper.check(data.batch(np.arange(batch_size), padded_size))
        folder.write(record)
        console().print(
            f"{f'resuming at step {start}' if start else 'training'}: {len(data):,} examples, "
            f"{len(record.labels):,} classes, {config.head} head, mesh {'x'.join(map(str, mesh.axis_sizes))}"
        )
        steps = range(start, record.total_steps)
        stream = batches(data, batch_size, padded_size, steps, config.seed)
        evaluate = None if valid is None else lambda: classifier()._evaluate(valid)
        _run(config, folder, stepper, steps, stream, evaluate)
        console().print(f"finished {record.total_steps} steps; the run is in {folder.path}")
        return classifier()


def _vocabulary(config: Config, examples: Examples, folder: RunFolder) -> Vocabulary:
    saved = folder.read().vocabulary if folder.latest_step() else None
    return saved or Vocabulary.fit(examples.texts, config.ngrams, config.max_features)


def _record(config: Config, examples: Examples, vocabulary: Vocabulary | None, own_encoder: bool) -> Record:
    digest = hashlib.sha256()
    for label, text in zip(*examples, strict=True):
        digest.update(f"{label}\0{text}\0".encode())
    return Record(
        config,
        labels=sorted(set(examples.labels)),
        vocabulary=vocabulary,
        own_encoder=own_encoder,
        data_digest=digest.hexdigest(),
        total_steps=config.total_steps(batches_per_epoch(len(examples.labels), config.batch_size)),
    )


def _run(
    config: Config,
    folder: RunFolder,
    stepper: Stepper,
    steps: range,
    stream: Iterator[Batch],
    evaluate: Callable[[], dict[str, float]] | None,
) -> None:
    saved, reports, since = steps.start, [], time.perf_counter()
    with (
        Logs(folder, steps.start, steps.stop) as logs,
        contextlib.closing(checkpoints.Saver(folder.checkpoints)) as saver,
    ):
        for step, batch in enumerate(stream, steps.start + 1):
            reports.append(stepper(batch))
            jax.block_until_ready(reports[-2:-1])  # One step ahead keeps the devices busy; more only queues.
            due = step % config.checkpoint_every == 0 or step == steps.stop
            if not due and step % config.log_every:
                continue
            loss, capped, examples = np.array(jax.device_get(reports), np.float64).T
            if not np.isfinite(loss).all():
                first_bad = step + 1 - len(loss) + np.isfinite(loss).argmin()
                raise _diverged(f"the loss is not finite at step {first_bad}", saved)
            metrics = {
                "loss": loss.sum() / examples.sum(),
                "capped": capped.sum() / examples.sum(),
                "examples_per_second": examples.sum() / (time.perf_counter() - since),
            }
            if config.learn_curvature:
                metrics["c"] = float(stepper.model.c())
            logs.training(step, metrics)
            if due:
                if not checkpoints.all_finite(stepper.state):
                    raise _diverged(f"a weight is not finite after step {step}", saved)
                if evaluate is not None:
                    logs.validation(step, evaluate())
                saver.save(step, stepper.state)
                saved = step
            reports, since = [], time.perf_counter()


def _diverged(what: str, saved: int) -> DivergedError:
    left = f"the checkpoint of step {saved} is kept" if saved else "no checkpoint was saved"
    return DivergedError(
        f"{what}, so training stopped; {left}. Repeat the command with a lower --learning-rate"
    )
