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

import numpy as np
import tyro

from hypdist.cli.parsing import FromFile, parse
from hypdist.cli.reporting import one_line_errors, write_result
from hypdist.cli.startup import joined, start
from hypdist.config.settings import Config, Settings, values_of
from hypdist.data import files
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


def split_file(recipe: Recipe, split: str) -> Path:
    from hypdist.sharding.peers import on_leader

    if texts := find(recipe.folder, f"{split}.json"):
        return texts
    labels, features = (find(recipe.folder, f"{split}_X_{name}.txt") for name in ("Y", "Xf"))
    if not (labels and features):
        raise UsageError(f"{recipe.folder} has no {split}.json, nor {split}_X_Y.txt with {split}_X_Xf.txt")
    beside = recipe.cache or default_cache() if address(recipe.out) else recipe.out.parent
    path = beside / f"{recipe.folder.resolve().name}-data" / f"{split}.txt"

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


def filtered_pairs(folder: Path) -> np.ndarray:
    """The test rows and classes that count neither way, as a product is not its own relative."""
    pairs = []
    for number, line in files.lines(path) if (path := find(folder, "filter_labels_test.txt")) else ():
        if len(fields := line.split()) == 2 and all(map(str.isdecimal, fields)):
            pairs.append(list(map(int, fields)))
        elif fields:
            raise UsageError(f"{path}, line {number}: expected a row and a class, not {line.strip()[:60]!r}")
    return np.array(pairs, np.int64).reshape(-1, 2)


def score(ranker: Ranker, test: Path, pairs: np.ndarray, propensity: tuple[float, float]) -> dict[str, float]:
    """As in the field's tools, a row without labels is a miss."""
    from hypdist.inference.metrics import RANKS, Metrics

    classes, most = ranker.record.classes, max(RANKS)
    dataset = ranker.inputs.of_source(test, ranker.record.origin.reading, "test").labelled()
    ids = classes.ids(pairs[:, 1].tolist())
    barred = np.unique((pairs[:, 0] * len(classes) + ids)[ids >= 0])
    metrics, spare = (
        Metrics(classes, None, propensity),
        int(np.bincount(barred // len(classes)).max(initial=0)),
    )
    for rows, _, ranked in ranker.rank(dataset, most + spare, probabilities=False):
        gone = np.isin(rows[:, None] * len(classes) + ranked, barred)
        order = np.argsort(gone, axis=1, kind="stable")[:, :most]
        metrics.add(dataset, rows, np.take_along_axis(np.where(gone, len(classes), ranked), order, 1))
    found, share = metrics.result(), len(dataset) / len(dataset.labels)
    names = (f"{kind}@{k}" for kind in ("p", "ndcg", "psp") for k in RANKS)
    scores = {name: found[name] * (1 if name.startswith("psp") else share) for name in names}
    return scores | {"rows": len(dataset.labels), "filtered_pairs": len(pairs)}


def main(recipe: Recipe) -> dict[str, float]:
    from hypdist.trainer import train

    with joined(recipe):
        recipe.check()
        start(recipe, recipe.cache)
        name, pairs = recipe.folder.resolve().name.lower(), filtered_pairs(recipe.folder)
        training, test = split_file(recipe, "trn"), split_file(recipe, "tst")
        columns = recipe.text_column
        if files.suffix(training) == ".json":
            columns = columns or ("title" if "titles" in name else "title,content")
        classifier = train(Config(train=training, text_column=columns, **values_of(Settings, recipe)))
        a, b = recipe.propensity or propensity_of(name)
        results = score(classifier._ranker, test, pairs, (a, b)) | {"propensity_a": a, "propensity_b": b}
        write_result(json.dumps(results))
        return results


if __name__ == "__main__":
    with one_line_errors():
        main(parse(Recipe))
