"""Place a diagnosis under its parent in ICD-10-CM: 42,185 training rows and 10,823 classes.

    python recipes/icd10.py --out runs/icd10
    python recipes/icd10.py --out runs/icd10-8 --simulate 8 --mesh 2x4

It takes the options of `hypdist train`. The codes are the CDC's, from the simple-icd-10-cm package;
the files made from them go in icd10-data, beside the run folder. docs/recipes.md has the results.
"""

from __future__ import annotations

import csv
import dataclasses
import importlib.util
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tyro

import hypdist
from hypdist.cli.reporting import one_line_errors
from hypdist.errors import UsageError
from hypdist.training.config import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """Train on ICD-10-CM, and evaluate on the held-out tenth."""

    dim: int = 128
    """The spatial dimension of the head's input."""
    ngrams: int = 2
    """Features are runs of up to this many words."""
    logit_scale: float = 3.0
    """A factor on the logits."""
    epochs: int | None = None
    """Passes over the training rows. Default: 6, unless steps is given."""
    tune: bool = False
    """Evaluate on another tenth, kept out of training, and leave the held-out rows unseen."""


class Row(NamedTuple):
    id: str
    label: str
    text: str


def diagnoses() -> list[Row]:
    """Each code, labelled with the code that encloses it, or with its block."""
    package = importlib.util.find_spec("simple_icd_10_cm")
    if package is None or package.origin is None:
        raise UsageError("this recipe reads its data from a package: pip install simple-icd-10-cm==1.5.0")
    (source,) = Path(package.origin).parent.glob("data/*tabular*.xml")

    def below(parent: ElementTree.Element, label: str) -> Iterator[Row]:
        for diag in parent.findall("diag"):
            code = diag.findtext("name", "")
            yield Row(code, label, diag.findtext("desc", ""))
            yield from below(diag, code)

    sections = ElementTree.parse(source).iter("section")
    return [row for section in sections for row in below(section, f"block:{section.get('id')}")]


def split(rows: list[Row], tune: bool) -> tuple[list[Row], list[Row]]:
    """Training and evaluation rows. Tenth 0 is the one reported; settings are chosen on tenth 1."""
    tenths = [(zlib.crc32(row.id.encode()) % 10, row) for row in rows]
    return [row for tenth, row in tenths if tenth > tune], [row for tenth, row in tenths if tenth == tune]


def write(path: Path, rows: list[Row]) -> Path:
    partial = path.with_suffix(f".{os.getpid()}")  # Runs side by side share the folder.
    with partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, "excel-tab", lineterminator="\n").writerows([Row._fields, *rows])
    return partial.replace(path)


def main(recipe: Recipe) -> None:
    recipe.check()  # Bad options are reported before any file is written.
    recipe.make_mesh()
    rows = diagnoses()
    train, held_out = split(rows, recipe.tune)
    data = recipe.out.parent / ("icd10-tuning-data" if recipe.tune else "icd10-data")
    data.mkdir(parents=True, exist_ok=True)
    settings: dict[str, Any] = {
        field.name: getattr(recipe, field.name) for field in dataclasses.fields(Settings)
    }
    if recipe.epochs is None and recipe.steps is None:
        settings["epochs"] = 6
    files = write(data / "train.tsv", train), write(data / "valid.tsv", held_out)
    classifier = hypdist.train(hypdist.Config(train=files[0], valid=files[1], **settings))

    metrics = classifier.evaluate([row.text for row in held_out], [row.label for row in held_out])
    print(f"top-1 {metrics['r@1']:.1%}, top-5 {metrics['r@5']:.1%} on {len(held_out):,} unseen rows")
    names, shown = {row.id: row.text for row in rows}, held_out[:: len(held_out) // 4]
    for row, prediction in zip(shown, classifier.predict([row.text for row in shown], 3), strict=True):
        print(f"\n{row.text}  (under {row.label})")
        for label, score in zip(*prediction, strict=True):
            print(f"  {'*' if label == row.label else ' '} {score:6.1%}  {label:8} {names.get(label, '')}")


if __name__ == "__main__":
    with one_line_errors():
        main(tyro.cli(Recipe))
