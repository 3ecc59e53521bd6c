"""`train`, which joins the parts."""

from __future__ import annotations

from collections.abc import Sequence

import optax
from flax import nnx

from hypdist.config.jobs import job_of
from hypdist.config.settings import Config
from hypdist.data.rows import Label
from hypdist.encoders.custom.code import Featurize, OwnCode
from hypdist.errors import UsageError
from hypdist.inference.classifier import Classifier
from hypdist.sharding import peers
from hypdist.sharding.mesh import with_auto_axes
from hypdist.sharding.processes import BatchShare
from hypdist.training import session
from hypdist.training.job import Callback, Hooks


def train(
    config: Config,
    *,
    encoder: nnx.Module | None = None,
    featurize: Featurize | None = None,
    classes: int | Sequence[Label] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> Classifier:
    """Trains a classifier into the folder `config.out`, or resumes the run that is there.

    Args:
        config: the data, the model and the schedule.
        encoder: any nnx module that maps a batch of features to (batch, config.dim). A copy of it is
            trained. The default is the one that `config.encoder` names.
        featurize: maps a list of texts to the encoder's input, a pytree of arrays with a row for each
            text. The default gives (ids, weights), each (batch, width), with ids below `config.max_features`.
        classes: the labels of a Grain data set, or their count if they are 0, 1, 2… It spares the pass
            over the data that would find them.
        optimizer: takes the place of the one that the config describes, with its learning rates and schedule.
        callbacks: each gets every line of metrics.jsonl as it is logged, in the first process only.

    Returns:
        The classifier, with the weights of the last step, or with `patience` of the best.

    Raises:
        ValueError: for bad input, before the folder is touched; or if the folder cannot be written.
        FloatingPointError: if the loss or a weight stops being finite. The last good checkpoint stays.
        KeyboardInterrupt, SystemExit: on Ctrl-C and SIGTERM, once the run is saved.

    Example:
        >>> from pathlib import Path
        >>> import hypdist
        >>> _ = Path("pets.tsv").write_text("label\\ttext\\ncat\\tit purrs\\ndog\\tit barks\\n")
        >>> config = hypdist.Config(train="pets.tsv", out="runs/pets", dim=4, steps=20, mesh="1x1")
        >>> hypdist.train(config).predict(["barks"], top_k=1)[0].labels
        ['dog']
    """
    config.join()
    with peers.fail_together():
        config.check()
        if featurize is not None and encoder is None:
            raise UsageError("featurize needs an encoder that takes its features; pass encoder= too")
        mesh = with_auto_axes(config.make_mesh())
        share = BatchShare.on(mesh)
        job = job_of(config, OwnCode(encoder, featurize), classes, Hooks(optimizer, callbacks))
        return Classifier(session.run(job, mesh, share))
