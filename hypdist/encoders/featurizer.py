"""What turns rows into an encoder's input: a vocabulary, a tokenizer, or the cropping of images."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hypdist.choices import Augmentation, Json, RowKind
from hypdist.data.rows import KNOWN_WORDS

if TYPE_CHECKING:
    from jax import Array

    from hypdist.data.corpus import Corpus
    from hypdist.data.features import EncoderInput, Features


class PortableInput(NamedTuple):
    """An input of an ONNX or StableHLO program."""

    dtype: str
    shape: tuple[int | str, ...]
    """A name stands for any size."""


class BatchOutline(NamedTuple):
    """A batch that exists only as shapes, for `hypdist plan`."""

    rows: int
    row_length: int
    """The mean count of a text's tokens."""
    devices: int
    array: Callable[..., Array]
    """Maps a shape and a dtype, by default int32, to a stand-in that is split over the devices."""


@dataclasses.dataclass(frozen=True)
class Featurizer:
    """The base class of what turns rows into an encoder's input, such as a vocabulary or a tokenizer.

    It is fitted before the first step, and its fields are what a run stores in features.json.
    """

    @property
    def takes(self) -> RowKind:
        raise NotImplementedError

    @property
    def column_names(self) -> list[str] | None:
        """The names of the numeric columns that it was fitted on. A later file's are looked up by them."""
        return None

    @property
    def input_width(self) -> int | None:
        """The count of features in the training file's header, or the width of its matrix."""
        return None

    @property
    def output_width(self) -> int | None:
        """The output width of the pretrained network that it belongs to, or None if there is none."""
        return None

    @property
    def pinned_source(self) -> str | None:
        """name@commit, if it came with a model from the Hugging Face Hub."""
        return None

    def stored(self) -> dict[str, Json]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def summary(self) -> str:
        """A few words for the first line of training."""
        raise NotImplementedError

    def for_range_of(self, corpus: Corpus) -> Featurizer:
        """A copy that suits the range of values in these training rows. For images, that is their bit depth.

        Every new run calls it, even on a featurizer that came with a model or from an earlier run.
        """
        return self

    def of_values(self, values: Sequence[Any]) -> Features | None:
        """The features of Python objects that no file could hold. None reads them as a file's rows."""
        return None

    def familiarity(self, features: Features, rows: np.ndarray) -> np.ndarray:
        """How much of each of these rows was seen in training.

        `KNOWN_NOTHING` means no feature, `KNOWN_PIECES` only parts of words, and `KNOWN_WORDS` anything more.
        """
        return np.full(len(rows), KNOWN_WORDS)

    def for_training(self, features: Features, augment: Augmentation, seed: int) -> Features:
        """Its `features` as training sees them."""
        return features

    def outlined(self, batch: BatchOutline) -> EncoderInput:
        """The shapes of a training batch's features."""
        raise NotImplementedError

    def portable_inputs(self) -> dict[str, PortableInput]:
        """What an exported program takes."""
        raise NotImplementedError
