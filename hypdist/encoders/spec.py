"""All that the rest of hypdist knows of a kind of encoder. Nothing else asks which kind it has."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.choices import Activations, Augmentation, Json, RowKind
from hypdist.data.cache import Cache
from hypdist.data.corpus import Corpus
from hypdist.data.features import EncoderInput, Features
from hypdist.encoders import running, schedules
from hypdist.encoders.featurizer import Featurizer
from hypdist.encoders.schedules import Situation
from hypdist.encoders.updates import EncoderUpdate
from hypdist.errors import UsageError
from hypdist.parts import Part, Statistics, Values

Matrix = Any
"""SciPy's or NumPy's."""


class Site(NamedTuple):
    """What an encoder is built for."""

    dim: int
    """The width of its output."""
    featurizer: Featurizer | None
    sampled: bool
    """Whether a step touches only a few of the head's rows, so that a dense update would dominate it."""


class Fitted(NamedTuple):
    """An encoder's outputs before the first step. Each class is initialised to point at its rows' outputs."""

    embed: Callable[[np.ndarray], np.ndarray]
    """Maps the indices of training rows to their outputs, which need not have the length `radius`."""
    radius: float
    """The length that the outputs have in training."""


class Featurized(NamedTuple):
    """An encoder, with the featurizer that its weights belong to."""

    encoder: Any
    featurizer: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSpec(Part):
    """A kind of encoder: its settings, and how to make its features and build, train and run its module.

    A new kind must have `fit`, `restore_featurizer`, `features` and `build`. The rest has defaults.
    """

    freeze_encoder: bool = False
    activations: Activations = "float32"
    remat: bool = False
    image_size: int | None = None
    augment: Augmentation = "warp"

    adapts: ClassVar[bool] = True
    """Whether the settings that the user did not give are chosen from the data, or take fixed defaults."""
    arguments: ClassVar[tuple[str, ...]] = ()
    """What the user must pass to `train` and `load`, as a run folder holds no code."""
    cheap: ClassVar[bool] = False
    """Whether a row is so cheap to encode that we can pad batches freely, and encode many class texts."""
    usual_rows: ClassVar[RowKind] = "sparse"
    """What `hypdist plan` assumes that it is given."""
    fits_to: ClassVar[str | None] = None
    """What `fit_weights` takes: the rows' "features", or the body's "outputs". With None it is not called."""

    # Defaults, for the settings that the user did not give.

    def unused(self, data: Statistics) -> dict[str, str]:
        if data.kind != "image":
            return dict.fromkeys(("image_size", "augment"), "the rows are not images")
        return {"augment": "a frozen encoder sees each image once"} if self.freeze_encoder else {}

    def training_defaults(self, situation: Situation) -> Values:
        """The logit scale, the batch size, the learning rates and the like."""
        return {
            "logit_scale": schedules.logit_scale(situation, radius=1),
            "batch_size": schedules.batch_size(situation.data.rows),
            "learning_rate": schedules.learning_rate(situation),
        }

    def default_steps(self, rows: int, dim: int, batch: int) -> int:
        return schedules.steps(rows, dim, batch)

    def default_warmup(self, steps: int) -> int | None:
        return None

    # From rows to features.

    def given_featurizer(self) -> Featurizer | None:
        """The one that comes with the encoder, if it is known before any row is read."""
        return None

    def fit(self, cache: Cache, corpus: Corpus) -> Featurizer | None:
        """What it learns of the training rows before any step. The run folder keeps it."""
        return None

    def restore_featurizer(self, stored: dict[str, Json]) -> Featurizer:
        """Undoes `Featurizer.stored`."""
        raise NotImplementedError

    def planned_featurizer(self, features: int) -> Featurizer:
        """One for `hypdist plan`, which has no rows and at most a count of `features`."""
        raise UsageError(
            "plan cannot know the input of this encoder; leave --encoder out for the head's part"
        )

    def reordered(self, site: Site) -> Featurizer | None:
        """The featurizer that `fit` just gave, with its features in the order that suits the module."""
        return site.featurizer

    def adjusted(self, earlier: Featurizer) -> Featurizer:
        """The featurizer of an earlier run or a pretrained model, with this spec's settings applied to it."""
        return earlier

    def refits(self, earlier: Featurizer) -> bool:
        """Whether a run that starts from another (--init-from) fits a featurizer of its own.

        If so, `take_over` matches the earlier weights to the new features by name.
        """
        return False

    def extended(self, cache: Cache, corpus: Corpus, earlier: Featurizer) -> Featurizer:
        """The earlier featurizer, with the features that only the new rows have.

        If the encoder `refits`, this takes the place of `fit` in an update: a run whose rows are only a part
        of what the earlier run knew.
        """
        raise NotImplementedError

    def added_rows(self, featurizer: Featurizer | None) -> dict[str, list[int]]:
        """The rows that `extended` added to each of the module's tables. An update trains no others."""
        return {}

    def features(self, cache: Cache, corpus: Corpus, featurizer: Featurizer | None) -> Features:
        """The module's input for these rows."""
        raise UsageError(f"{corpus.source} holds {corpus.kind} rows, which this run's encoder does not take")

    def features_of_values(self, values: Sequence[Any], featurizer: Featurizer | None) -> Features | None:
        """As `Featurizer.of_values`."""
        return None if featurizer is None else featurizer.of_values(values)

    # The network.

    def build(self, site: Site, rngs: nnx.Rngs) -> nnx.Module:
        """A module from a batch of features to (batch, dim). A parameter is sharded as it is annotated."""
        raise NotImplementedError

    def class_terms_shape(self, featurizer: Featurizer | None) -> tuple[int, int] | None:
        """If the model has `ClassTerms`: how many features there are, and how many a class keeps."""
        return None

    def body(self, encoder: nnx.Module) -> nnx.Module:
        """The part that is frozen, or has the encoder's own learning rate. `finish` runs the rest."""
        return encoder

    def encode(self, body: nnx.Module, features: EncoderInput, parts: int = 1) -> Array:
        """The body's output. In several `parts`, the activations of only one exist at a time."""
        return running.run(body, features, self.activations, self.remat, parts)

    def finish(self, encoder: nnx.Module, encoded: Array) -> Array:
        """Runs what follows the `body`, such as a projection, on the body's output."""
        return encoded

    # Training.

    def load_weights(self, encoder: nnx.Module, featurizer: Featurizer | None) -> None:
        """Gives a new run's encoder the weights that it comes with, if any."""

    def fit_weights(self, encoder: nnx.Module, features: Features, members: Matrix, fresh: bool) -> Fitted:
        """Initialises a `fresh` encoder's weights from the training rows, and gives its outputs for them.

        An encoder that is not `fresh` has an earlier run's weights, and keeps them. `members` is a sparse
        matrix of classes × rows, which says which rows have which class.
        """
        raise NotImplementedError

    def take_over(self, earlier: Featurized, new: Featurized) -> str | None:
        """Copies the weights of the run that this one starts from. May return a note on what was kept."""
        kept = nnx.state(earlier.encoder, nnx.Not(nnx.RngState))
        nnx.update(new.encoder, jax.tree.map(jnp.copy, nnx.to_pure_dict(kept)))
        return None

    def update(self, encoder: nnx.Module, in_place: bool) -> type[EncoderUpdate]:
        """How a step updates it. With `in_place`, rows may be updated before the whole gradient is known."""
        return EncoderUpdate

    # Predicting.

    def infer(self, body: nnx.Module, features: EncoderInput) -> Array:
        """`encode`, where no gradient is needed."""
        return self.encode(body, features)

    def on_host(self, encoder: nnx.Module) -> Callable[[Features], Features]:
        """Does on the host whatever part of its work would make a program's shape depend on the rows."""
        return lambda features: features

    def output_length(self) -> float | None:
        """The length that the encoder scales its output to, if it does."""
        return None

    def directions_on_host(self, encoder: nnx.Module) -> Callable[[Features, np.ndarray], np.ndarray] | None:
        """For an encoder that has an `output_length`, a NumPy function in its place; or None.

        The function maps features and some of their rows to vectors (rows, dim) along the rows' outputs.
        """
        return None

    def serving_batch_size(self, featurizer: Featurizer | None) -> int:
        """The most rows that the server ranks at a time. So many fill the ranker's small batch."""
        return 16 if self.cheap else 8

    def of_every_shape(self, featurizer: Featurizer | None, rows: int) -> Iterator[tuple[int, Features]]:
        """Made-up features to warm a server up with, if a batch's shape depends on the lengths of its rows.

        Each comes with its count of rows. Together they have every shape of a batch of at most `rows`.
        """
        return iter(())

    def portable_output(self, encoder: nnx.Module, given: Mapping[str, Array]) -> Array:
        """Its output for `Featurizer.portable_inputs`, in operations that convert to other runtimes."""
        raise UsageError("this run's encoder cannot be converted; export without --to")

    def has_shortcut(self, featurizer: Featurizer | None) -> bool:
        """Whether NumPy alone can run it, so that an export can answer without starting JAX."""
        return False
