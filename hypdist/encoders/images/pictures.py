"""Images as batches of square pixels, cropped, and in training augmented."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax import Array

from hypdist.choices import Augmentation, Json, RowKind
from hypdist.cores import on_all_cores, usable_cores
from hypdist.data import decoding
from hypdist.data.bit_depth import Images
from hypdist.data.corpus import Corpus
from hypdist.data.features import Features
from hypdist.data.ragged import Ragged
from hypdist.encoders.featurizer import BatchOutline, Featurizer, PortableInput
from hypdist.errors import UsageError
from hypdist.sharding.processes import BatchShare

if TYPE_CHECKING:
    from PIL.Image import Image

_BILINEAR, _AFFINE, _MIRROR = 2, 0, 0
"""Pillow's numbers for them."""


class Pixels(NamedTuple):
    values: np.ndarray | Array  # (batch, size, size, 3) uint8
    real: np.ndarray | Array
    """Which rows are not padding. How many are depends on the mesh."""

    @classmethod
    def unpadded(cls, values: Array) -> Pixels:
        return cls(values, np.ones(1, bool))


@dataclasses.dataclass(frozen=True)
class Pictures(Featurizer):
    """An image's shorter side, or with `squash` each, is scaled, and the square in the middle is kept."""

    size: int
    kept: float = 1.0
    """The share of the scaled side that the square takes."""
    squash: bool = False
    resample: int = _BILINEAR
    network: dict[str, Json] | None = None
    """The fields of a pretrained model's `VisionShape`."""
    bit_depth: int | None = dataclasses.field(default=16, kw_only=True)
    """How many bits the training images used, of those that had more than 8. None if none had."""
    snapshot: str | None = None
    """name@commit, of a pretrained model from the Hub."""

    @property
    def pinned_source(self) -> str | None:
        return self.snapshot

    @property
    def takes(self) -> RowKind:
        return "image"

    @property
    def output_width(self) -> int | None:
        return self.network["width"] if self.network else None

    def summary(self) -> str:
        return f"images of {self.size} × {self.size}"

    def of_values(self, values: Sequence[decoding.Source]) -> PictureRows:
        return PictureRows(self, list(values)).checked()

    def for_range_of(self, corpus: Corpus) -> Pictures:
        if corpus.kind != "image":  # `features` refuses it.
            return self
        return dataclasses.replace(self, bit_depth=PictureRows(self, corpus.content).images().depth())

    def for_training(self, features: Features, augment: Augmentation, seed: int) -> Features:
        assert isinstance(features, PictureRows)
        return dataclasses.replace(features, training=(augment, seed))

    def outlined(self, batch: BatchOutline) -> Pixels:
        return Pixels(
            batch.array((batch.rows, self.size, self.size, 3), np.uint8), batch.array((batch.rows,), bool)
        )

    def portable_inputs(self) -> dict[str, PortableInput]:
        return {"pixels": PortableInput("uint8", ("batch", self.size, self.size, 3))}

    def sized(self, size: int | None) -> Pictures:
        if size and self.network and size % self.network["patch"]:
            raise UsageError(
                f"image_size must be a multiple of this model's {self.network['patch']}, not {size}"
            )
        return dataclasses.replace(self, size=size or self.size)

    def features(self, corpus: Corpus) -> PictureRows:
        if corpus.kind != "image":
            raise UsageError(f"{corpus.source} holds {corpus.kind} rows, and this encoder takes images")
        return PictureRows(self, corpus.content).checked()

    def middle(self, image: Image) -> Image:
        scaled, sides = round(self.size / self.kept), np.array(image.size)
        whole = np.array([scaled, scaled]) if self.squash else sides * scaled // sides.min()
        corner = (whole - self.size) // 2
        if self.network and whole.max() <= 8 * scaled:  # In two steps, to round as its training did.
            left, top = corner.tolist()
            return image.resize(whole.tolist(), self.resample).crop(
                (left, top, left + self.size, top + self.size)
            )
        return self._part(image, corner * sides / whole, self.size * sides / whole)

    def _part(self, image: Image, corner: np.ndarray, sides: np.ndarray) -> Image:
        (left, top), (right, bottom) = corner.tolist(), np.minimum(corner + sides, image.size).tolist()
        return image.resize((self.size, self.size), self.resample, (left, top, right, bottom))

    def cropped(self, image: Image, draws: np.ndarray) -> Image:
        """From 35% of the area up, at a ratio of sides within 4 to 3. `draws` are from −1 to 1."""
        whole, area = np.array(image.size), image.width * image.height * (0.675 + 0.325 * draws[0])
        sides = np.minimum(np.sqrt(area * (4 / 3) ** np.array([draws[1], -draws[1]])), whole)
        image = self._part(image, (whole - sides) * (1 + draws[2:4]) / 2, sides)
        return image.transpose(_MIRROR) if draws[4] > 0 else image  # type: ignore[arg-type]

    def warped(self, image: Image, draws: np.ndarray) -> Image:
        """Each axis is stretched by up to 15%, tilted by up to 9° and shifted by up to 5%."""
        image, half, (p, q, r, s, x, y) = self.middle(image), self.size / 2, draws.tolist()
        a, b, d, e = math.exp(0.14 * p), 0.16 * q, 0.16 * r, math.exp(0.14 * s)
        matrix = a, b, half * (1 - a - b + 0.1 * x), d, e, half * (1 - d - e + 0.1 * y)
        return image.transform(image.size, _AFFINE, matrix, _BILINEAR, fillcolor=image.getpixel((0, 0)))  # type: ignore[arg-type]


def suited_size(side: float) -> int:
    """For a network that is trained from scratch."""
    return int(np.clip(8 * round(side / 8), 16, 112))


@dataclasses.dataclass(frozen=True)
class PictureRows:
    pictures: Pictures
    sources: Ragged | Sequence[decoding.Source]
    """Packed locators, or the user's own values."""
    training: tuple[Augmentation, int] | None = None
    """With the seed. Training's batches are made in workers, and any other on all cores."""
    bare: bool = False
    """Whether a batch is the array alone, for the user's encoder."""

    def source(self, row: int) -> decoding.Source:
        return (
            decoding.locator_at(self.sources, row) if isinstance(self.sources, Ragged) else self.sources[row]
        )

    def images(self) -> Images:
        return Images(len(self.sources), self.source)

    def checked(self) -> PictureRows:
        if self.pictures.bit_depth is None:
            self.images().require_full_range()
        return self

    def for_batches(self, batches: Sequence[np.ndarray]) -> PictureRows:
        return self

    def square(self, row: int, draws: np.ndarray) -> np.ndarray:
        pictures, (kind, _) = self.pictures, self.training or ("none", 0)
        if kind == "none":
            return np.asarray(pictures.middle(decoding.decoded(self.source(row), None, pictures.bit_depth)))
        image = decoding.decoded(self.source(row), 2 * pictures.size, pictures.bit_depth)
        return np.asarray((pictures.warped if kind == "warp" else pictures.cropped)(image, draws))

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Pixels | np.ndarray:
        """Every process draws for the whole batch, and opens only its own images."""
        seed, mine = self.training[1] if self.training else 0, share.of(np.arange(size))
        draws = np.random.RandomState([seed, epoch, rows[0]]).uniform(-1, 1, (len(rows), 6))
        values = np.zeros((len(mine), self.pictures.size, self.pictures.size, 3), np.uint8)

        def fill(places: np.ndarray) -> None:
            for place in places.tolist():
                at = mine[place] % len(rows)
                values[place] = self.square(int(rows[at]), draws[at])

        places = np.flatnonzero((mine < len(rows)) | self.bare)
        if self.training or self.pictures.size < 64:  # With small images, threads only wait for each other.
            fill(places)
        else:
            list(on_all_cores(fill, np.array_split(places, usable_cores())))
        return values if self.bare else Pixels(values, mine < len(rows))
