"""Train on a data set of the Extreme Classification Repository, as it is distributed.

    python recipes/xc.py LF-AmazonTitles-131K --out runs/lf131k --encoder distilbert/distilbert-base-uncased

It takes the options of `hypdist train`. The folder has trn.json and tst.json, or else trn_X_Y.txt and
trn_X_Xf.txt with their tst twins; any may be gzipped. docs/recipes.md has settings for two of the sets.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from hypdist.cli.parsing import FromFile, parse
from hypdist.cli.recipe import write_table
from hypdist.cli.reporting import one_line_errors, write_result
from hypdist.cli.startup import joined, start
from hypdist.config.settings import Config, Settings, values_of
from hypdist.data import files, formats
from hypdist.data.exclusions import Pairs
from hypdist.data.rows import Reading
from hypdist.errors import UsageError
from hypdist.folders import address, default_cache

if TYPE_CHECKING:
    from hypdist.inference.ranker import Ranker


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(FromFile):
    """Train on the training split, and score the test split once, at the end."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    """The unpacked data set."""
    text_column: str | None = None
    """Default: title, if the folder's name has "Titles" in it, or else title,content."""
    propensity: tuple[float, float] | None = None
    """A and B. Default: 0.6 2.6 if the folder is named for Amazon's products, or else 0.55 1.5."""
    class_texts: bool = False
    """Use the classes' titles, from lbl.json."""


def find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def propensity_of(name: str) -> tuple[float, float]:
    return (0.6, 2.6) if "amazon" in name and "amazoncat" not in name else (0.55, 1.5)


def joined_lines(labels: Path, features: Path) -> Iterator[str]:
    """The two matrices of a split, as one file in the Repository's other format."""
    left, right = files.lines(labels), files.lines(features)
    sizes = [next(lines, (1, ""))[1].split() for lines in (left, right)]
    if any(len(size) != 2 for size in sizes) or sizes[0][0] != sizes[1][0]:
        raise UsageError(f"{labels} and {features} must begin with the same count of rows, and their widths")
    yield f"{sizes[0][0]} {sizes[1][1]} {sizes[0][1]}\n"
    for (_, marks), (_, values) in zip(left, right, strict=False):  # The reader checks the count.
        pairs = (pair.partition(":") for pair in marks.split())
        yield ",".join(label for label, _, value in pairs if value.strip("0.") or not value) + " " + values


def data_folder(recipe: Recipe) -> Path:
    beside = recipe.cache or default_cache() if address(recipe.out) else recipe.out.parent
    return beside / f"{recipe.folder.resolve().name}-data"


def split_file(recipe: Recipe, split: str) -> Path:
    from hypdist.sharding.peers import on_leader

    if texts := find(recipe.folder, f"{split}.json"):
        return texts
    labels, features = (find(recipe.folder, f"{split}_X_{name}.txt") for name in ("Y", "Xf"))
    if not (labels and features):
        raise UsageError(f"{recipe.folder} has no {split}.json, nor {split}_X_Y.txt with {split}_X_Xf.txt")
    path = data_folder(recipe) / f"{split}.txt"

    def write() -> None:
        if not path.exists() or path.stat().st_mtime < max(labels.stat().st_ctime, features.stat().st_ctime):
            from hypdist.runs.places import place, staged

            with (
                staged(place(path.parent)) as scratch,
                (scratch / path.name).open("w", encoding="utf-8") as file,
            ):
                file.writelines(joined_lines(labels, features))

    on_leader(write)
    write()
    return path


def titles(recipe: Recipe) -> Path:
    """The classes' titles, as a table with their numbers."""
    if not (path := find(recipe.folder, "lbl.json")):
        raise UsageError(f"--class-texts needs lbl.json, which {recipe.folder} lacks")
    rows = formats.read(path, Reading(text_column="title"), labelled=False)
    numbered = ((str(number), row.content or "") for number, row in enumerate(rows))
    return write_table(data_folder(recipe) / "classes.tsv", ("label", "text"), numbered)


def score(
    ranker: Ranker, test: Path, pairs: Pairs | None, propensity: tuple[float, float]
) -> dict[str, float]:
    """As in the field's tools, a row without labels is a miss."""
    dataset = ranker.inputs.of_source(test, "test")
    found = ranker.evaluate(
        pairs.applied([dataset], ranker.record.classes, ranker.inputs.reading) if pairs else [dataset],
        propensity,
    )
    share = found["examples"] / len(dataset)
    names = (name for name in found if name.startswith(("p@", "ndcg@", "psp@")))
    scores = {name: found[name] * (1 if name.startswith("psp") else share) for name in names}
    return scores | {"rows": len(dataset), "filtered_pairs": len(pairs.rows) if pairs else 0}


def main(recipe: Recipe) -> dict[str, float]:
    from hypdist.trainer import train

    with joined(recipe):
        recipe.check()
        start(recipe, recipe.cache)
        name, barred = recipe.folder.resolve().name.lower(), find(recipe.folder, "filter_labels_test.txt")
        pairs = Pairs.read(barred) if barred else None
        training, test = split_file(recipe, "trn"), split_file(recipe, "tst")
        columns = recipe.text_column
        if files.suffix(training) == ".json":
            columns = columns or ("title" if "titles" in name else "title,content")
        texts, settings = titles(recipe) if recipe.class_texts else None, values_of(Settings, recipe)
        classifier = train(Config(train=training, text_column=columns, class_texts=texts, **settings))
        a, b = recipe.propensity or propensity_of(name)
        results = score(classifier._ranker, test, pairs, (a, b)) | {"propensity_a": a, "propensity_b": b}
        write_result(json.dumps(results))
        return results


if __name__ == "__main__":
    with one_line_errors():
        main(parse(Recipe))
