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
        """For inference, which does not read `real`, so that one entry does for a batch of any size."""
        return cls(values, np.ones(1, bool))


@dataclasses.dataclass(frozen=True)
class Pictures(Featurizer):
    """The featurizer of images, which makes each a square of `size` pixels a side.

    An image is scaled until its shorter side, or with `squash` both sides, measure `size / kept`. The square
    is then cut from its middle.
    """

    size: int
    kept: float = 1.0
    """The share of the scaled side that the square takes."""
    squash: bool = False
    resample: int = _BILINEAR
    network: dict[str, Json] | None = None
    """The fields of a pretrained model's `VisionShape`."""
    bit_depth: int | None = dataclasses.field(default=16, kw_only=True)
    """How many bits the training images used, such as 12 in files of 16. None if all files had only 8."""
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
        """The square from the middle of the scaled image, with no augmentation."""
        scaled, sides = round(self.size / self.kept), np.array(image.size)
        whole = np.array([scaled, scaled]) if self.squash else sides * scaled // sides.min()
        corner = (whole - self.size) // 2
        # A pretrained model's own preprocessor resizes and then crops, which rounds differently from doing
        # both at once. We follow it, unless the image is so elongated that the resized copy would be huge.
        if self.network and whole.max() <= 8 * scaled:
            left, top = corner.tolist()
            return image.resize(whole.tolist(), self.resample).crop(
                (left, top, left + self.size, top + self.size)
            )
        return self._part(image, corner * sides / whole, self.size * sides / whole)

    def _part(self, image: Image, corner: np.ndarray, sides: np.ndarray) -> Image:
        (left, top), (right, bottom) = corner.tolist(), np.minimum(corner + sides, image.size).tolist()
        return image.resize((self.size, self.size), self.resample, (left, top, right, bottom))

    def cropped(self, image: Image, draws: np.ndarray) -> Image:
        """A random crop of 35% to 100% of the area, with sides in a ratio of 3:4 to 4:3, perhaps mirrored.

        `draws` are uniform from −1 to 1. They choose the area, the ratio, x, y, and whether to mirror.
        """
        whole, area = np.array(image.size), image.width * image.height * (0.675 + 0.325 * draws[0])
        sides = np.minimum(np.sqrt(area * (4 / 3) ** np.array([draws[1], -draws[1]])), whole)
        image = self._part(image, (whole - sides) * (1 + draws[2:4]) / 2, sides)
        return image.transpose(_MIRROR) if draws[4] > 0 else image  # type: ignore[arg-type]

    def warped(self, image: Image, draws: np.ndarray) -> Image:
        """Each axis is stretched by up to 15%, tilted by up to 9° and shifted by up to 5%."""
        image, half = self.middle(image), self.size / 2
        stretch_x, tilt_x, tilt_y, stretch_y, shift_x, shift_y = draws.tolist()
        # Pillow reads the pixel (x, y) from (a x + b y + c, d x + e y + f). With no shift, the centre stays.
        a, b = math.exp(0.14 * stretch_x), 0.16 * tilt_x
        d, e = 0.16 * tilt_y, math.exp(0.14 * stretch_y)
        c, f = half * (1 - a - b + 0.1 * shift_x), half * (1 - d - e + 0.1 * shift_y)
        matrix = a, b, c, d, e, f
        return image.transform(image.size, _AFFINE, matrix, _BILINEAR, fillcolor=image.getpixel((0, 0)))  # type: ignore[arg-type]


def suited_size(side: float) -> int:
    """For a network that is trained from scratch."""
    return int(np.clip(8 * round(side / 8), 16, 112))


@dataclasses.dataclass(frozen=True)
class PictureRows:
    """The `Features` of a set of images, which are decoded only when a batch is read."""

    pictures: Pictures
    sources: Ragged | Sequence[decoding.Source]
    """Where each image is, as a packed `Locator`, or the values that the user gave in Python."""
    training: tuple[Augmentation, int] | None = None
    """In training, the augmentation and its seed. Batches are then made in workers, and need no threads."""
    bare: bool = False
    """Whether a batch is the array alone, for the user's encoder."""

    def source(self, row: int) -> decoding.Source:
        return (
            decoding.locator_at(self.sources, row) if isinstance(self.sources, Ragged) else self.sources[row]
        )

    def images(self) -> Images:
        return Images(len(self.sources), self.source)

    def checked(self) -> PictureRows:
        """Itself, unless a model trained on 8 bits would misread these images' range, which is an error."""
        if self.pictures.bit_depth is None:
            self.images().require_full_range()
        return self

    def for_batches(self, batches: Sequence[np.ndarray]) -> PictureRows:
        return self

    def square(self, row: int, draws: np.ndarray) -> np.ndarray:
        """One image's pixels, which in training are augmented by the random numbers in `draws`."""
        pictures = self.pictures
        kind = self.training[0] if self.training else "none"
        if kind == "none":
            return np.asarray(pictures.middle(decoding.decoded(self.source(row), None, pictures.bit_depth)))
        image = decoding.decoded(self.source(row), 2 * pictures.size, pictures.bit_depth)
        return np.asarray((pictures.warped if kind == "warp" else pictures.cropped)(image, draws))

    def read(self, rows: np.ndarray, size: int, share: BatchShare, epoch: int = 0) -> Pixels | np.ndarray:
        """This process's share of a batch. It opens only its own images.

        Every process draws the whole batch's random numbers, so that augmentation is the same on any mesh.
        """
        seed = self.training[1] if self.training else 0
        mine = share.of(np.arange(size))
        draws = np.random.RandomState([seed, epoch, rows[0]]).uniform(-1, 1, (len(rows), 6))
        values = np.zeros((len(mine), self.pictures.size, self.pictures.size, 3), np.uint8)

        def fill(places: np.ndarray) -> None:
            for place in places.tolist():
                at = mine[place] % len(rows)
                values[place] = self.square(int(rows[at]), draws[at])

        # Padding stays black. A `bare` batch has no mask to tell it by, so there it repeats real images.
        places = np.flatnonzero((mine < len(rows)) | self.bare)
        if self.training or self.pictures.size < 64:  # With small images, threads only wait for each other.
            fill(places)
        else:
            list(on_all_cores(fill, np.array_split(places, usable_cores())))
        return values if self.bare else Pixels(values, mine < len(rows))
