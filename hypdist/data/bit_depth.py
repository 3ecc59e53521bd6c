"""How many bits a set of images uses, where its files have room for more than 8.

Such images are called deep. A 12-bit camera writes 16-bit files, and one of those alone looks just like a
dark 16-bit image, so the depth is measured over the whole set.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hypdist.cores import on_all_cores
from hypdist.data import decoding
from hypdist.errors import UsageError

_SAMPLE = 512
"""Images that are looked at, to learn whether a set has any of more than 8 bits."""


class _Peak(NamedTuple):
    """The highest value of one image."""

    value: int
    name: str
    is_colour: bool


@dataclasses.dataclass(frozen=True)
class Images:
    """A set of `count` images, where `source(i)` gives image i."""

    count: int
    source: Callable[[int], decoding.Source]

    def _peaks(self, rows: Sequence[int]) -> list[_Peak]:
        """The peak of each deep image among these rows."""
        return [peak for peak in on_all_cores(_peak, map(self.source, rows)) if peak is not None]

    def _measured(self) -> list[_Peak]:
        """The peaks of a sample, or of all images if the sample leaves the depth in doubt."""
        sample = range(0, self.count, 1 + self.count // _SAMPLE)
        peaks = self._peaks(sample)
        if peaks and len(sample) < self.count and _bits(max(peaks).value) != 16:
            return self._peaks(range(self.count))
        return peaks

    def depth(self) -> int | None:
        """The bits that its deep images use, or None if it has no such image."""
        if not (peaks := self._measured()):
            return None
        highest, usual = max(peaks), int(np.quantile([peak.value for peak in peaks], 0.9, method="higher"))
        bits = _bits(highest.value)
        if bits > 8 and usual < 2**bits // 16:
            raise UsageError(
                f"{highest.name} has values up to {highest.value:,}, and nine in ten of the images only "
                f"0 to {usual:,}, so those would be nearly black; scale all the images to one range"
            )
        if bits != 16 and any(peak.is_colour for peak in peaks):
            colour = max(peak for peak in peaks if peak.is_colour)
            raise UsageError(
                f"{colour.name} has 16 bits a colour, and the values of all such images lie within "
                f"0 to {colour.value:,}; scale them to 0 to 65,535, or save them in 8 bits"
            )
        return bits

    def require_full_range(self) -> None:
        """Raises unless any deep images use all 16 bits, which a model that was trained on none assumes."""
        if (peaks := self._measured()) and _bits((highest := max(peaks)).value) != 16:
            raise UsageError(
                f"{highest.name} has more than 8 bits, and the values of all such images lie within 0 to "
                f"{highest.value:,}. The model was trained on 8 bits: save them so, "
                "or scale them to 0 to 65,535"
            )


def _bits(value: int) -> int:
    """The bits that hold `value`, rounded up to a depth that sensors have: an even one, from 8 up."""
    bits = max(value.bit_length(), 8)
    return bits + bits % 2


def _peak(source: decoding.Source) -> _Peak | None:
    """None for an image of 8 bits, of which only the header is read."""
    name = decoding.name_of(source)
    with decoding.opened(source) as image:
        if decoding.is_deep_grey(image):
            return _Peak(int(decoding.grey_levels(image).max()), name, is_colour=False)
        if decoding.is_deep_colour(image):  # Pillow keeps only the upper byte, so this is an upper bound.
            return _Peak(int(np.asarray(image.convert("RGB")).max()) * 256 + 255, name, is_colour=True)
    return None
