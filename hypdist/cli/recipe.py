"""What the classification recipes share: the split, the files, the run and its report."""

from __future__ import annotations

import csv
import dataclasses
import importlib.util
import io
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hypdist.cli.parsing import FromFile
from hypdist.cli.reporting import write_result
from hypdist.cli.startup import import_trainer, joined, start
from hypdist.config.settings import Config, Settings, values_of
from hypdist.errors import UsageError
from hypdist.model.kinds import is_model
from hypdist.parts import Values
from hypdist.terminal import warn

if TYPE_CHECKING:
    from hypdist.inference.classifier import Classifier


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeSettings(FromFile):
    tune: bool = False
    """For choosing settings: hold out a second tenth of the rows and evaluate on it, not the test tenth."""
    class_texts: bool = False
    """Train with the classes' names or texts. Add --exclude-own-class if a class's text is also a row."""


class Row(NamedTuple):
    id: str
    label: str
    text: str


class Task(NamedTuple):
    """A recipe's data, before it is split and written to files."""

    rows: list[Row]
    edges: list[tuple[str, str]]
    """The hierarchy's (child, parent) pairs."""
    names: Mapping[str, str]
    """What to show beside a label."""
    texts: Mapping[str, str] | None = None
    """Each class's text, where that is more than its name."""

    def class_texts(self) -> list[tuple[str, str]]:
        texts = self.texts or self.names
        return [(label, texts[label]) for label in sorted({row.label for row in self.rows})]


def package_folder(module: str, requirement: str) -> Path:
    found = importlib.util.find_spec(module)
    if found is None or found.origin is None:
        raise UsageError(f"this recipe reads its data from a package: pip install {requirement}")
    return Path(found.origin).parent


def split(rows: list[Row], tune: bool) -> tuple[list[Row], list[Row]]:
    """Splits the rows into training and evaluation rows, by a hash of their ids into ten parts.

    Tenth 0 is the test set. With `tune`, tenth 1 is evaluated instead, and neither is trained on.
    """
    evaluated = 1 if tune else 0
    tenths = [(zlib.crc32(row.id.encode()) % 10, row) for row in rows]
    train = [row for tenth, row in tenths if tenth > evaluated]
    held_out = [row for tenth, row in tenths if tenth == evaluated]
    return train, held_out


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    """Writes a TSV file, unless it has this content already, and returns its path. Every process calls it."""
    from hypdist.runs.places import replace
    from hypdist.sharding.peers import on_leader

    text = io.StringIO()
    csv.writer(text, "excel-tab", lineterminator="\n").writerows([header, *rows])
    content = text.getvalue().encode()

    def write() -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != content:
                replace(path, content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    # The leader goes first. The rest then find the file there, or write their own if they share no disk.
    on_leader(write)
    write()
    return path


def data_folder(recipe: Settings, name: str) -> Path:
    """The folder NAME-data: beside the run folder, or in the cache if the run folder is in a bucket."""
    from hypdist.folders import default_cache
    from hypdist.runs.folder import RunFolder

    parent = recipe.out.parent if RunFolder(recipe.out).local else (recipe.cache or default_cache())
    return parent / f"{name}-data"


def configure(recipe: RecipeSettings, name: str, task: Task, epochs: int) -> Config:
    """Writes the task's files into its `data_folder`, and returns the config that trains on them.

    `epochs` is the recipe's default. It is multiplied by `epoch_factor`, since a small `dim` needs more.
    """
    from hypdist.encoders.schedules import epoch_factor

    presets: Values = {}
    if not is_model(recipe.encoder):  # A recipe's own defaults are for the bag of words.
        dim = recipe.dim or recipe.presets.get("dim")
        presets = recipe.presets | {"epochs": epochs * (epoch_factor(int(dim)) if dim else 1)}
    settings: dict[str, Any] = values_of(Settings, recipe) | {"presets": presets}
    train, held_out = split(task.rows, recipe.tune)
    data = data_folder(recipe, f"{name}-tuning" if recipe.tune else name)
    return Config(
        train=write_table(data / "train.tsv", Row._fields, train),
        valid=write_table(data / "valid.tsv", Row._fields, held_out),
        hierarchy=write_table(data / "hierarchy.tsv", ("child", "parent"), task.edges),
        class_texts=write_table(data / "classes.tsv", ("label", "text"), task.class_texts())
        if recipe.class_texts
        else None,
        **settings,
    )


def run(recipe: RecipeSettings, name: str, make_task: Callable[[], Task], epochs: int) -> None:
    """Runs a recipe: trains on its task, prints the score and a few predictions, and saves plots."""
    import_trainer()
    from hypdist.trainer import train

    with joined(recipe):
        recipe.check()  # Bad options are reported before any file is written.
        start(recipe, recipe.cache)
        recipe.make_mesh()  # Only to report a bad mesh now, before the data is prepared.
        task = make_task()
        _report(recipe, task, train(configure(recipe, name, task, epochs)))


def _report(recipe: RecipeSettings, task: Task, classifier: Classifier) -> None:
    from hypdist.runs.folder import RunFolder

    _, held_out = split(task.rows, recipe.tune)
    folder = RunFolder(recipe.out)
    found = folder.validation(folder.latest_step())
    scores = f"top-1 {found['r@1']:.1%}, top-5 {found['r@5']:.1%}" if found else "no score"
    protocol = ", with class texts" if recipe.class_texts else ""
    if recipe.exclude_own_class:
        protocol += ", own class left out"
    write_result(f"{scores} on {len(held_out):,} unseen rows{protocol}")
    shown = held_out[:: max(1, len(held_out) // 4)]
    for row, prediction in zip(shown, classifier.predict([row.text for row in shown], 3), strict=True):
        write_result(f"\n{row.text}  (under {row.label})")
        for label, score in zip(*prediction, strict=True):
            mark = "*" if label == row.label else " "
            write_result(f"  {mark} {score:6.1%}  {label:8} {task.names.get(str(label), '')}")
    if importlib.util.find_spec("matplotlib"):
        from hypdist.plots.saving import save_pictures

        try:
            write_result(
                f"\npictures: {', '.join(map(str, save_pictures(recipe.out, lambda: classifier._ranker)))}"
            )
        except UsageError as error:  # A finished run may be read-only.
            warn(str(error))
