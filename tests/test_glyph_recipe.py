import bz2
import shutil
from pathlib import Path

import matplotlib
import pytest

from hypdist.data import decoding
from recipes import fonts, glyphs

FONT = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"


def test_a_character_that_a_font_lacks_is_left_out():
    ((character, image),) = fonts.drawn(FONT, 0, "一 H")
    picture = decoding.decoded(image)
    assert character == "H" and picture.getpixel((0, 0))[0] == 255 and picture.getpixel((24, 22))[0] < 50


def test_missing_fonts_are_named_by_their_packages(tmp_path):
    with pytest.raises(ValueError, match="apt-get install fonts-noto-cjk fonts-arphic-uming"):
        glyphs.prepare(glyphs.Recipe(out=tmp_path / "run", share=tmp_path))


@pytest.mark.slow
def test_the_recipe_reports_each_face_and_draws_its_picture(tmp_path, monkeypatch, capsys):
    letters = [chr(code) for code in range(0x100, 0x240)]
    for folder in ("fonts", "unicode"):
        (tmp_path / folder).mkdir()
    shutil.copy(FONT, tmp_path / "fonts")
    lines = (f"U+{ord(letter):04X}\tkRSUnicode\t{1 + ord(letter) % 3}'.4\n" for letter in letters)
    (tmp_path / "unicode/Unihan_IRGSources.txt.bz2").write_bytes(bz2.compress("".join(lines).encode()))
    faces = tuple(fonts.Face(name, "a-package", FONT.name) for name in "abcd")
    for name, value in {"CHARACTERS": letters, "TRAINING": faces[:2], "HELD_OUT": faces[2:]}.items():
        monkeypatch.setattr(fonts, name, value)
    monkeypatch.setattr(glyphs, "UNSEEN", 100)
    options = {"characters": 8, "image_size": 16, "dim": 8, "steps": 60, "mesh": "1x1"}
    glyphs.main(glyphs.Recipe(out=tmp_path / "run", share=tmp_path, **options))
    printed = capsys.readouterr().out
    assert printed.count("top-5 100.0% of 8") == 2 and "100 unseen characters: recall@1" in printed
    assert (tmp_path / "run/plots/glyphs.png").read_bytes().startswith(b"\x89PNG")
