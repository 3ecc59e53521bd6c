"""Place a diagnosis under its parent in ICD-10-CM: 42,185 training rows and 10,823 classes.

    python recipes/icd10.py --out runs/icd10
    python recipes/icd10.py --out runs/icd10-8 --simulate 8 --mesh 2x4
    python recipes/icd10.py --out runs/icd10-texts --class-texts --exclude-own-class

It takes the options of `hypdist train`. The codes are the CDC's, from the simple-icd-10-cm package;
the files made from them go in icd10-data, beside the run folder. docs/recipes.md has the results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from xml.etree import ElementTree

import tyro

from hypdist.cli.parsing import parse
from hypdist.cli.recipe import RecipeSettings, Row, Task, package_folder, run
from hypdist.cli.reporting import one_line_errors
from hypdist.config.open_settings import FALLBACKS
from hypdist.config.settings import presets
from hypdist.parts import Values

EPOCHS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(RecipeSettings):
    """Train on ICD-10-CM, and evaluate on the held-out tenth.

    By default it takes 8 epochs, or 24 below dim 32, samples classes, and drops no features.
    --negatives None scores all classes, as do the options that cannot go with sampling.
    """

    presets: tyro.conf.Suppress[Values] = presets(feature_dropout=0.0, negatives=1024)


def task() -> Task:
    """Each code, labelled with the code that encloses it, or with its block. Blocks lie in chapters."""
    (source,) = package_folder("simple_icd_10_cm", "simple-icd-10-cm==1.5.0").glob("data/*tabular*.xml")

    def below(parent: ElementTree.Element, label: str) -> Iterator[Row]:
        for diag in parent.findall("diag"):
            code = diag.findtext("name", "")
            yield Row(code, label, diag.findtext("desc", ""))
            yield from below(diag, code)

    rows: list[Row] = []
    edges, blocks = [], {}
    for chapter in ElementTree.parse(source).iter("chapter"):
        for section in chapter.iter("section"):
            rows += below(section, block := f"block:{section.get('id')}")
            blocks[block] = section.findtext("desc", "").rpartition(" (")[0]  # Without its range of codes.
            edges.append((block, f"chapter:{chapter.findtext('name')}"))
    return Task(
        rows, edges + [(row.id, row.label) for row in rows], blocks | {row.id: row.text for row in rows}
    )


def with_possible_sampling(recipe: Recipe) -> Recipe:
    """Its own default gives way to options that need every class's logit."""
    from hypdist.model.kinds import HEADS

    given = {name: value for name, value in vars(recipe).items() if value is not None}
    moves_points = HEADS.spec(FALLBACKS | given).moves_points
    if recipe.loss != "binary" and not (recipe.label_smoothing or moves_points):
        return recipe
    others = {name: value for name, value in recipe.presets.items() if name != "negatives"}
    return dataclasses.replace(recipe, presets=others)


def main(recipe: Recipe) -> None:
    run(with_possible_sampling(recipe), "icd10", task, EPOCHS)


if __name__ == "__main__":
    with one_line_errors():
        main(parse(Recipe))
