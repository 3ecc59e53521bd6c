"""From an image's file to the RGB picture that a person sees."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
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

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".pgm",
    ".ppm",
)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
"""The only formats that Pillow may try. Some of its others, such as EPS, run an external program."""

_MAX_METADATA = 2**26
"""Bytes of a PNG's colour profile or text, once unpacked. Pillow's own limit, 1 MiB, refuses real files."""

_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What undoes each EXIF orientation."""

_STRAY_SHARE = 0.01
"""So many of an image's pixels may lie far outside its range, as dead and hot pixels do. They are clipped."""

Source = Any
"""A locator, a path, a file's bytes, a Pillow image, or an array of uint8."""


@functools.cache
def pillow() -> Any:
    module = require_extra("PIL.Image", "images")
    png: Any = require_extra("PIL.PngImagePlugin", "images")
    png.MAX_TEXT_CHUNK = max(png.MAX_TEXT_CHUNK, _MAX_METADATA)
    # Pillow's reader of EXIF warns of each malformed tag, and does not name the file.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
    return module


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(source) if isinstance(source, Locator) else "an image of the input"


@contextlib.contextmanager
def opened(source: Source, content: bytes | None = None) -> Iterator[Image]:
    """Opens an image, reading only its header. Errors in the block become a `UsageError` that names it.

    For an ArrayRecord locator, `content` may give the encoded image, so that the record is not read again.
    """
    module = pillow()
    if isinstance(source, str | os.PathLike):
        source = Locator(os.fspath(source))
    name = name_of(source)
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
    except (UsageError, MemoryError):
        raise
    except module.DecompressionBombError:
        raise too_large from None
    except module.UnidentifiedImageError:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # A damaged file can make a decoder raise nearly anything.
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def shorter_side(source: Source, content: bytes | None = None) -> int:
    """An image's shorter side in pixels. Raises for a file that is missing, too large, or no image."""
    with warnings.catch_warnings(action="ignore"), opened(source, content) as image:
        return min(image.size)


def locator_at(packed: Ragged, row: int) -> Locator:
    """Where a row's image is. `packed` is the `content` of a `Corpus` of images."""
    start, stop = packed.starts[row : row + 2]
    return Locator.unpacked(packed.values[start:stop].tobytes())


def usual_side(packed: Ragged) -> float:
    """The median of the shorter sides of some of a corpus's images."""
    some = range(0, len(packed), 1 + len(packed) // 64)
    return float(np.median([shorter_side(locator_at(packed, row)) for row in some]))


def decoded(source: Source, least: int | None = None, bit_depth: int | None = None) -> Image:
    """The image in 8-bit RGB, turned upright, with any transparent parts on a white background.

    A JPEG may be decoded smaller, down to `least` pixels a side. An image of more than 8 bits is taken to
    use `bit_depth` of them, by default 16.
    """
    bits = bit_depth or 16
    with opened(source) as image:
        if least:
            image.draft("RGB", (least, least))
        if bits != 16 and is_deep_colour(image):
            raise ValueError(f"it has 16 bits a colour, and training had greys of 0 to {2**bits - 1:,}")
        image.load()
        image = _upright(image)
        if is_deep_grey(image):
            image = pillow().fromarray(_in_8_bits(grey_levels(image), bits))
        if image.has_transparency_data:
            image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _upright(image: Image) -> Image:
    """The image, turned as its EXIF orientation says.

    `ImageOps.exif_transpose` would also write the EXIF back, and so fail at any malformed tag.
    """
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # As in a viewer, EXIF that cannot be read leaves the image as it is.
        return image
    return image if turn is None else image.transpose(pillow().Transpose[turn])


def is_deep_grey(image: Image) -> bool:
    """Whether it has one channel of more than 8 bits, which Pillow would clip and not scale."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image) -> bool:
    """Whether its file has 16 bits a colour, of which Pillow keeps the upper 8. Ask before loading it."""
    # Only the decoder's arguments show the depth: a raw mode such as RGB;16B, or a PPM's highest value.
    layouts = (str(tile.args) for tile in getattr(image, "tile", ()))
    deep = r"'RGB', 65535" if image.format == "PPM" else r";16[BLN]"
    return not is_deep_grey(image) and any(re.search(deep, layout) for layout in layouts)


def grey_levels(image: Image) -> np.ndarray:
    """Those of a deep grey image. Call it inside `opened`, which names the file in an error."""
    levels = np.asarray(image)
    if image.mode == "F":
        raise ValueError(f"its pixels are floats, {_range_of(levels)}; save them as integers of 8 or 16 bits")
    if np.mean(levels < 0) > _STRAY_SHARE:
        raise ValueError(f"its values are {_range_of(levels)}; shift all the images to start at 0")
    return np.maximum(levels, 0)


def _in_8_bits(levels: np.ndarray, bits: int) -> np.ndarray:
    """Scales levels of `bits` bits to 8, and clips them. It raises if many exceed twice the range."""
    shifted = levels >> (bits - 8)
    if np.mean(shifted > 2 * 255) > _STRAY_SHARE:
        raise ValueError(
            f"its values are {_range_of(levels)}, and the model takes 0 to {2**bits - 1:,}; scale it to those"
        )
    return np.minimum(shifted, 255).astype(np.uint8)


def _range_of(levels: np.ndarray) -> str:
    style = ".6g" if levels.dtype.kind == "f" else ","
    return f"{levels.min():{style}} to {levels.max():{style}}"
