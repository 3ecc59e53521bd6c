"""From an image's file to the RGB picture that a person sees."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hypdist.data import array_records
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Locator
from hypdist.errors import UsageError, require_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pgm", ".ppm")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
"""Some of Pillow's others run a program."""

Source = Any
"""A locator, a path, a file's bytes, a Pillow image, or an array of uint8."""


def pillow() -> Any:
    return require_extra("PIL.Image", "images")


@contextlib.contextmanager
def opened(source: Source, content: bytes | None = None) -> Iterator[Image]:
    """Only its header is read so far. `content` is that of a locator's record, if it is at hand."""
    module = pillow()
    if isinstance(source, str | os.PathLike):
        source = Locator(os.fspath(source))
    name = source if isinstance(source, Locator) else "an image of the input"
    too_large = UsageError(f"{name} has over {MAX_PIXELS:,} pixels; scale it down")
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Locator):
                source = source.path if source.record is None else content or array_records.read(source)[0]
            if isinstance(source, str | bytes):
                file = io.BytesIO(source) if isinstance(source, bytes) else source
                source = stack.enter_context(module.open(file, formats=_FORMATS))
            elif not isinstance(source, module.Image):
                if (array := np.asarray(source)).dtype != np.uint8 or array.ndim not in (2, 3):
                    raise UsageError(
                        f"an image's array is uint8 (height, width[, 3]), not {array.dtype} {array.shape}"
                    )
                source = module.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
            if source.width * source.height > MAX_PIXELS:
                raise too_large
            yield source
    except UsageError:
        raise
    except module.DecompressionBombError:
        raise too_large from None
    except module.UnidentifiedImageError:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, TypeError, EOFError) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def shorter_side(source: Source, content: bytes | None = None) -> int:
    """It raises for a file that is missing, too large, or no image."""
    with warnings.catch_warnings(action="ignore"), opened(source, content) as image:
        return min(image.size)


def locator_at(packed: Ragged, row: int) -> Locator:
    """From the content of a corpus of images."""
    start, stop = packed.starts[row : row + 2]
    return Locator.unpacked(packed.values[start:stop].tobytes())


def usual_side(packed: Ragged) -> float:
    """The median of the shorter sides of some of a corpus's images."""
    some = range(0, len(packed), 1 + len(packed) // 64)
    return float(np.median([shorter_side(locator_at(packed, row)) for row in some]))


def decoded(source: Source, least: int | None = None) -> Image:
    """Upright, and on white. A JPEG may be decoded smaller, down to `least` pixels a side."""
    with opened(source) as image:
        if least:
            image.draft("RGB", (least, least))
        image.load()
        if image.getexif().get(0x0112, 1) != 1:
            image = require_extra("PIL.ImageOps", "images").exif_transpose(image)
        if image.mode == "F":
            raise ValueError("its pixels are floats of no known range")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them.
            image = pillow().fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
