"""Chinese characters, drawn from Debian's fonts, and their radicals."""

from __future__ import annotations

import bz2
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hypdist.errors import UsageError, require_extra

CHARACTERS = [chr(code) for code in range(0x4E00, 0x9FA6)]
SIDE = 48


class Face(NamedTuple):
    name: str
    package: str
    file: str
    number: int = 0
    """In a collection: the face with the mainland's forms."""


TRAINING = (
    Face("noto-sans", "fonts-noto-cjk", "NotoSansCJK-Regular.ttc", 2),
    Face("noto-sans-bold", "fonts-noto-cjk", "NotoSansCJK-Bold.ttc", 2),
    Face("noto-serif", "fonts-noto-cjk", "NotoSerifCJK-Regular.ttc", 2),
    Face("noto-serif-bold", "fonts-noto-cjk", "NotoSerifCJK-Bold.ttc", 2),
    Face("uming", "fonts-arphic-uming", "uming.ttc"),
    Face("ukai", "fonts-arphic-ukai", "ukai.ttc"),
    Face("zenhei", "fonts-wqy-zenhei", "wqy-zenhei.ttc"),
    Face("hanazono", "fonts-hanazono", "HanaMinA.ttf"),
)
HELD_OUT = (
    Face("wenkai", "fonts-lxgw-wenkai", "LXGWWenKai-Regular.ttf"),
    Face("microhei", "fonts-wqy-microhei", "wqy-microhei.ttc"),
    Face("babelstone", "fonts-babelstone-han", "BabelStoneHan.ttf"),
)


def located(folder: Path, wanted: Iterable[tuple[str, str]]) -> list[Path]:
    """For pairs of a package and its file."""
    found = [(package, next(folder.rglob(file), None)) for package, file in wanted]
    if missing := dict.fromkeys(package for package, path in found if path is None):
        raise UsageError(f"{folder} lacks some of this recipe's data: apt-get install {' '.join(missing)}")
    return [path for _, path in found if path]


def drawn(path: Path, index: int, characters: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """A PNG of each character that the font has: black on white, and centred by its ink."""
    images, fonts = (require_extra(f"PIL.{name}", "images") for name in ("Image", "ImageFont"))
    pen, font = (
        require_extra("PIL.ImageDraw", "images"),
        fonts.truetype(path, 2 * SIDE, index, layout_engine=0),
    )

    def ink(character: str) -> bytes | None:
        pen.Draw(sheet := images.new("L", (4 * SIDE, 4 * SIDE))).text((SIDE, SIDE // 2), character, 255, font)
        if not (box := sheet.getbbox()):
            return None
        x, y, half = (
            (box[0] + box[2]) / 2,
            (box[1] + box[3]) / 2,
            0.57 * max(box[2] - box[0], box[3] - box[1], SIDE),
        )
        square = sheet.crop((x - half, y - half, x + half, y + half)).resize((SIDE, SIDE), images.BILINEAR)
        square.point(_INVERTED).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    absent = ink("\U0010fffd")
    return ((one, image) for one in characters if (image := ink(one)) not in (None, absent) and image)


_INVERTED = [*range(255, -1, -1)]


def radicals(path: Path) -> dict[str, str]:
    """From Unihan's IRG sources, as the signs of the Kangxi block."""
    with bz2.open(path, "rt", encoding="utf-8") as lines:
        rows = (line.split() for line in lines if line.startswith("U+") and "\tkRSUnicode\t" in line)
        return {chr(int(row[0][2:], 16)): chr(0x2EFF + int(row[2].split(".")[0].strip("'"))) for row in rows}
