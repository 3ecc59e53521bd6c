"""Place a noun under its hypernym in WordNet 3.0: 73,973 training rows and 16,897 classes.

    python recipes/wordnet.py --out runs/wordnet

It takes the options of `hypdist train`. The nouns are Princeton's, from Debian's wordnet-base or the folder
given as --wordnet; the files made from them go beside the run folder. docs/recipes.md has the results.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

import tyro

from hypdist.cli.parsing import parse
from hypdist.cli.recipe import RecipeSettings, Row, Task, run
from hypdist.cli.reporting import one_line_errors
from hypdist.config.settings import presets
from hypdist.errors import UsageError
from hypdist.parts import Values

DEBIAN_FOLDER = Path("/usr/share/wordnet")
EPOCHS = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(RecipeSettings):
    """Train on WordNet's nouns with sampled classes, and evaluate on the held-out tenth."""

    wordnet: Path = DEBIAN_FOLDER
    """WordNet 3.0's dict folder."""
    presets: tyro.conf.Suppress[Values] = presets(dim=256, negatives=1024, char_ngrams=0, opening_words=8)


class Synset(NamedTuple):
    offset: str
    lemmas: list[str]
    hypernyms: list[str]
    gloss: str


def synsets(folder: Path, part: str = "noun") -> list[Synset]:
    """Those of one part of speech in WordNet 3.0."""
    try:
        lines = (path := folder / f"data.{part}").read_text(encoding="utf-8").splitlines()
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; install Debian's wordnet-base, "
            "or name WordNet's dict folder with --wordnet"
        ) from None

    def synset(line: str) -> Synset:
        fields, _, gloss = line.partition(" | ")
        offset, _, _, count, *rest = fields.split()
        words, rest = rest[: 2 * int(count, 16) : 2], rest[2 * int(count, 16) :]
        pointers = rest[1 : 1 + 4 * int(rest[0])]
        above = [to for kind, to in zip(pointers[::4], pointers[1::4], strict=True) if kind in ("@", "@i")]
        return Synset(offset, [word.replace("_", " ") for word in words], above, gloss.strip())

    return [synset(line) for line in lines if not line.startswith(" ")]  # The licence is indented.


def task(folder: Path, part: str = "noun") -> Task:
    """Each noun's lemmas and gloss, labelled with its first hypernym."""
    nouns = synsets(folder, part)
    texts = {noun.offset: f"{', '.join(noun.lemmas)}: {noun.gloss}" for noun in nouns}
    return Task(
        [Row(n.offset, n.hypernyms[0], texts[n.offset]) for n in nouns if n.hypernyms],
        [(noun.offset, above) for noun in nouns for above in noun.hypernyms],
        {noun.offset: noun.lemmas[0] for noun in nouns},
        texts,
    )


def main(recipe: Recipe) -> None:
    run(recipe, "wordnet", lambda: task(recipe.wordnet), EPOCHS)


if __name__ == "__main__":
    with one_line_errors():
        main(parse(Recipe))
