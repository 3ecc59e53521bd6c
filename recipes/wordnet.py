from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hypdist.errors import UsageError

DEBIAN_FOLDER = Path("/usr/share/wordnet")


class Synset(NamedTuple):
    offset: str
    lemmas: list[str]
    hypernyms: list[str]
    gloss: str


def synsets(folder: Path) -> list[Synset]:
    """The nouns of WordNet 3.0, from its data.noun."""
    try:
        lines = (folder / "data.noun").read_text(encoding="utf-8").splitlines()
    except OSError as error:
        raise UsageError(
            f"cannot read {folder / 'data.noun'}: {error.strerror}; install Debian's wordnet-base, "
            "or name WordNet's dict folder with --wordnet"
        ) from None

    def synset(line: str) -> Synset:
        fields, _, gloss = line.partition(" | ")
        offset, _, _, count, *rest = fields.split()
        words, pointers = rest[: 2 * int(count, 16) : 2], rest[2 * int(count, 16) + 1 :]
        above = [to for kind, to in zip(pointers[::4], pointers[1::4], strict=True) if kind in ("@", "@i")]
        return Synset(offset, [word.replace("_", " ") for word in words], above, gloss.strip())

    return [synset(line) for line in lines if not line.startswith(" ")]  # The licence is indented.
