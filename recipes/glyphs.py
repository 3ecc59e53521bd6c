"""Recognise 20,000 Chinese characters in font families that training never saw.

    python recipes/glyphs.py --out runs/glyphs

It takes the options of `hypdist train`, and names the Debian packages that it lacks. The images go in
glyphs-data, beside the run folder. docs/recipes.md has the results.
"""

from __future__ import annotations

import dataclasses
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if not __package__:  # Run as a script.
    sys.path.insert(0, str(Path(__file__).parent.parent))

import tyro

from hypdist.cli.parsing import FromFile, parse
from hypdist.cli.recipe import data_folder, write_table
from hypdist.cli.reporting import one_line_errors, write_result
from hypdist.cli.startup import joined, start
from hypdist.config.settings import Config, Settings, presets, values_of
from hypdist.data import array_records, decoding
from hypdist.data.rows import Locator
from hypdist.errors import UsageError, require_extra
from hypdist.parts import Values
from hypdist.terminal import console
from recipes import fonts

if TYPE_CHECKING:
    from hypdist.inference.classifier import Classifier

UNSEEN = 902
"""So many characters are kept out of training altogether."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(FromFile):
    """Train on eight faces, and evaluate on three other families. It takes 5 epochs."""

    tune: bool = False
    """Evaluate on the training faces' brush style, kept out of training, and leave the others unseen."""
    characters: int = 20_000
    """How many to train on."""
    share: Path = Path("/usr/share")
    """The folder that holds fonts and unicode."""
    presets: tyro.conf.Suppress[Values] = presets(image_size=40, negatives=2048, epochs=5)
    checkpoint_every: int = 4000
    log_every: int = 100


def write_records(path: Path, font: Path, face: fonts.Face, characters: Sequence[str]) -> None:
    if path.exists():
        return
    console().print(f"drawing {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    module, partial = (
        require_extra("array_record.python.array_record_module", "images"),
        path.with_suffix(".partial"),
    )
    writer = module.ArrayRecordWriter(str(partial), "group_size:1,uncompressed")
    for character, image in fonts.drawn(font, face.number, characters):
        writer.write(array_records.example(image, character))
    writer.close()
    partial.rename(path)


def prepare(recipe: Recipe) -> tuple[Path, Path]:
    """The data's folder, with a file for each face in train, valid and unseen; and a font for captions."""
    from hypdist.sharding.peers import on_leader

    if not 1 < recipe.characters <= len(fonts.CHARACTERS) - UNSEEN:
        raise UsageError(f"characters must be from 2 to 20000, not {recipe.characters}")
    shuffled = sorted(fonts.CHARACTERS, key=lambda character: zlib.crc32(character.encode()))
    unseen, known = sorted(shuffled[:UNSEEN]), sorted(shuffled[UNSEEN : UNSEEN + recipe.characters])
    brush = [face for face in fonts.TRAINING if face.name == "ukai" and recipe.tune]
    parts = {
        "train": ([face for face in fonts.TRAINING if face not in brush], known),
        "valid": (brush or fonts.HELD_OUT, known),
        "unseen": (fonts.TRAINING[-3:] if recipe.tune else fonts.HELD_OUT, unseen),
    }
    faces = fonts.TRAINING + fonts.HELD_OUT
    paths = dict(
        zip(faces, fonts.located(recipe.share / "fonts", (face[1:3] for face in faces)), strict=True)
    )
    (unihan,) = fonts.located(recipe.share / "unicode", [("unicode-data", "Unihan_IRGSources.txt.bz2")])
    data = data_folder(recipe, f"glyphs{'-tuning' * recipe.tune}-{recipe.characters}".removesuffix("-20000"))

    def write() -> None:
        for part, (chosen, characters) in parts.items():
            for face in chosen:
                write_records(data / part / f"{face.name}.array_record", paths[face], face, characters)

    on_leader(write)
    write()
    radicals = fonts.radicals(unihan)
    write_table(data / "hierarchy.tsv", ("child", "parent"), ((one, radicals[one]) for one in known))
    return data, paths[fonts.TRAINING[0]]


def report(classifier: Classifier, data: Path) -> None:
    from hypdist.inference import open_set

    ranker, tops = classifier._ranker, {}
    for path in sorted(data.glob("valid/*.array_record")):
        found = ranker.evaluate(ranker.inputs.of_file(path))
        tops[path.stem] = found["r@1"]
        write_result(
            f"{path.stem:12} top-1 {found['r@1']:.1%}, top-5 {found['r@5']:.1%} of {found['examples']:,}"
        )
    write_result(f"{'mean':12} top-1 {sum(tops.values()) / len(tops):.1%}")
    unseen = ranker.inputs.of_file(data / "unseen/*.array_record")
    found = open_set.evaluate(ranker, unseen, [1e-4])
    write_result(
        f"{found['classes']} unseen characters: recall@1 {found['recall@1']:.1%}, and "
        f"{found['tar@0.0001']:.1%} of pairs verified at 1 false accept in 10,000"
    )


def picture(classifier: Classifier, data: Path, font: Path) -> bytes:
    """For each face, a row of glyphs that are spread over its file, and a row of its first mistakes."""
    import io

    from matplotlib.figure import Figure

    paths, columns = sorted(data.glob("valid/*.array_record")), 12
    figure = Figure(figsize=(columns, 2.8 * len(paths)), layout="constrained")
    for panel, path in zip(figure.subfigures(len(paths), squeeze=False).flat, paths, strict=True):
        count = array_records.count(str(path))
        places = (Locator(str(path), record) for record in range(0, count, 1 + count // 2000))
        images, labels = zip(*map(array_records.read, places), strict=True)
        rows = [*zip(images, labels, classifier.predict(images, 1), strict=True)]
        mistakes = [row for row in rows if row[1] != row[2].labels]
        panel.suptitle(f"{path.stem}: some glyphs, and some mistakes with the true character in brackets")
        for line, shown in zip(panel.subplots(2, columns), (rows, mistakes), strict=True):
            for axes in line:
                axes.set_axis_off()
            for axes, (image, truth, best) in zip(
                line, shown[:: max(1, len(shown) // columns)], strict=False
            ):
                axes.imshow(decoding.decoded(image))
                wrong = truth != best.labels
                caption = f"{best.labels[0]} {best.scores[0]:.0%}" + f" ({truth[0]})" * wrong
                axes.set_title(caption, font=font, fontsize=11, color="firebrick" if wrong else "black")
    figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return file.getvalue()


def main(recipe: Recipe) -> None:
    from hypdist.runs.folder import RunFolder
    from hypdist.runs.places import make_folder, replace
    from hypdist.sharding.peers import on_leader
    from hypdist.trainer import train

    with joined(recipe):
        recipe.check()
        require_extra("matplotlib", "glyphs")
        start(recipe, recipe.cache)
        recipe.make_mesh()
        data, font = prepare(recipe)
        files: dict[str, Any] = {part: data / part / "*.array_record" for part in ("train", "valid")}
        classifier = train(Config(hierarchy=data / "hierarchy.tsv", **values_of(Settings, recipe) | files))
        report(classifier, data)
        content, folder = picture(classifier, data, font), RunFolder(recipe.out)

        def save() -> None:
            with folder.writing():
                make_folder(folder.path / "plots")
                replace(folder.path / "plots/glyphs.png", content)

        on_leader(save)
        write_result(f"picture: {folder.path / 'plots/glyphs.png'}")


if __name__ == "__main__":
    with one_line_errors():
        main(parse(Recipe))
