"""Texts, vectors and images: how a request writes each kind of example, and what the model is given for it.

A check here sees one request's examples, so its verdict never depends on the other requests in a batch.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import Field, StrictStr

from hypdist.data import decoding
from hypdist.data.rows import MAX_FEATURES, MAX_ID, Sparse
from hypdist.encoders.inputs import Inputs
from hypdist.errors import UsageError

Example = str | np.ndarray | Sparse | bytes | None
"""A text, a vector, or the content of an image's file. None is a blank text, whose answer is empty."""


class Kind:
    """A kind of example."""

    list_type: Any
    """The type that pydantic checks a request's list of items against."""
    description: str
    sample: Example
    """A valid example to warm up with, or None if none is known."""
    default_body_bytes = 2**23
    is_slow_to_read = False
    """Whether `read` may take long enough to hold up the server's other connections."""

    def read(self, items: Sequence[Any]) -> list[Example]:
        """The examples that one request's items stand for. A `UsageError` names a bad item's position."""
        raise NotImplementedError


def kind_for(inputs: Inputs) -> Kind:
    if inputs.takes_texts:
        return Texts()
    return Images(inputs) if inputs.featurizer and inputs.featurizer.takes == "image" else Vectors(inputs)


class Texts(Kind):
    list_type = list[StrictStr]
    description = "Texts. A blank one gets empty lists."
    sample = "a text"
    default_body_bytes = 2**20  # A byte of text takes far more time and memory to featurize.

    def read(self, items: Sequence[str]) -> list[Example]:
        return [text if text.strip() else None for text in items]


_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_FeatureId = Annotated[int, Field(strict=True, ge=0, lt=MAX_ID)]
_LARGEST = float(np.finfo(np.float32).max)


class SparseVector(pydantic.BaseModel, extra="forbid"):
    """The features that are not zero, numbered as in the training data."""

    ids: Annotated[list[_FeatureId], Field(max_length=MAX_FEATURES, fail_fast=True)]
    values: Annotated[list[_Number], Field(max_length=MAX_FEATURES, fail_fast=True)]


_DenseVector = Annotated[list[_Number], Field(min_length=1, max_length=MAX_FEATURES, fail_fast=True)]
_Vector = Annotated[
    Annotated[_DenseVector, pydantic.Tag("dense")] | Annotated[SparseVector, pydantic.Tag("sparse")],
    pydantic.Discriminator(lambda item: "sparse" if isinstance(item, dict) else "dense"),
]


class Vectors(Kind):
    list_type = list[_Vector]

    def __init__(self, inputs: Inputs) -> None:
        self._width = inputs.featurizer.input_width if inputs.featurizer else None
        width = f" of {self._width:,} features" if self._width else ""
        self.description = f"Vectors{width}. Each is a list of numbers, or an object with ids and values."
        # `raw` vectors go straight to the user's encoder. Their width is unknown, so there is no sample.
        self.sample = None if inputs.raw else Sparse(np.zeros(1, np.int32), np.ones(1, np.float32))

    def read(self, items: Sequence[list[float] | SparseVector]) -> list[Example]:
        return [self._vector(item, f"texts[{position}]") for position, item in enumerate(items)]

    def _vector(self, item: list[float] | SparseVector, where: str) -> Example:
        return self._dense(item, where) if isinstance(item, list) else self._sparse(item, where)

    def _dense(self, item: list[float], where: str) -> np.ndarray:
        if self._width and len(item) != self._width:
            raise UsageError(f"{where} has {len(item):,} features, and this model takes {self._width:,}")
        return _in_float32(item, where)

    def _sparse(self, item: SparseVector, where: str) -> Sparse:
        if len(item.ids) != len(item.values):
            raise UsageError(f"{where} has {len(item.ids):,} ids and {len(item.values):,} values")
        if self._width and max(item.ids, default=0) >= self._width:
            raise UsageError(f"{where} has an id outside this model's 0 to {self._width - 1:,}")
        return Sparse(np.array(item.ids, np.int32), _in_float32(item.values, where))


def _in_float32(numbers: list[float], where: str) -> np.ndarray:
    values = np.array(numbers, np.float64)
    if np.abs(values).max(initial=0) > _LARGEST:
        raise UsageError(f"{where} has a number that is too large for float32")
    return values.astype(np.float32)


class Images(Kind):
    list_type = list[Annotated[StrictStr, Field(json_schema_extra={"contentEncoding": "base64"})]]
    description = "Images. Each is the content of its file in base64, and never a path or a URL."
    sample = np.zeros((8, 8, 3), np.uint8)
    is_slow_to_read = True

    def __init__(self, inputs: Inputs) -> None:
        decoding.pillow()  # If Pillow is missing, fails at the start and says what to install.
        self._inputs = inputs

    def read(self, items: Sequence[str]) -> list[Example]:
        """Gives bytes, since further on a string would be opened as a path. Most images stay undecoded."""
        files: list[Example] = []
        pixels = 0
        for position, item in enumerate(items):
            try:
                files.append(base64.b64decode("".join(item.split()), validate=True))
                with decoding.opened(files[-1]) as image:
                    pixels += image.width * image.height
            except ValueError as error:
                cause = error if isinstance(error, UsageError) else "it is not base64"
                raise UsageError(
                    f"texts[{position}]: {cause}. Send the content of an image's file in base64, "
                    "and not its path or URL"
                ) from None
            if pixels > decoding.MAX_PIXELS:  # A small file may hold a huge image, which is slow to decode.
                raise UsageError(f"a request's images may have {decoding.MAX_PIXELS:,} pixels together")
        # Called only for its check, which refuses images whose bit depth the model would misread. It judges
        # them as a set, so in a whole batch another request's images could hide the fault.
        self._inputs.encoder.features_of_values(files, self._inputs.featurizer)
        return files
