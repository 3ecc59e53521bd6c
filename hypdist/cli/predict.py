"""`hypdist predict`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence

from hypdist.choices import Json
from hypdist.cli.arguments import Answering, Trained
from hypdist.cli.reporting import write_result
from hypdist.config.settings import values_of
from hypdist.data.rows import Label, kind_of
from hypdist.errors import UsageError, require_fraction, require_positive

_SMALL = 2**20
"""Bytes."""

Answers = Iterator[tuple[Sequence[Json] | None, Iterable[tuple[list[Label], list[float]]]]]
"""For each group of rows: their ids, if they have any, and their labels and scores."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(Answering):
    """Write a JSON line for each row or plain line, with its best labels and their probabilities."""

    top_k: int = 5
    """How many labels to give."""
    threshold: float = 0.0
    """Of those, give only the ones with at least this probability."""

    def run(self) -> None:
        require_positive(top_k=self.top_k)
        require_fraction(threshold=self.threshold)
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        for ids, predictions in self._by_shortcut() or self._on_devices():
            answers = [{"labels": labels, "scores": scores} for labels, scores in predictions]
            if ids is not None:
                answers = [{"id": one} | answer for one, answer in zip(ids, answers, strict=True)]
            write_result("\n".join(map(encode, answers)))

    def _on_devices(self) -> Answers:
        ranker = self.load()
        for dataset in self.datasets(ranker, labelled=False):
            yield dataset.ids, ranker.predict([dataset], self.top_k, self.threshold)

    def _by_shortcut(self) -> Answers | None:
        """For a pipe or a small file, starting JAX would take longer than all the rest."""
        from hypdist.data import files, formats
        from hypdist.inference.shortcut import Shortcut

        plain = values_of(Trained, self) == values_of(Trained, Trained(run_dir=self.run_dir))
        small = self.file == files.STDIN or (self.file.is_file() and self.file.stat().st_size < _SMALL)
        if not (plain and small and (shortcut := Shortcut.of(self.run_dir))):
            return None

        def answers() -> Answers:
            rows = formats.read(self.file, self.reading(shortcut.reading, False), labelled=False, text=True)
            for group in files.as_available(rows, 256):
                if (kind := kind_of(group[0].content)) != "text":
                    raise UsageError(f"{self.file} holds {kind} features, and this model takes texts")
                texts = [
                    row.content.encode(errors="replace").decode() for row in group
                ]  # As a corpus has them.
                ids = [row.id for row in group] if self.id_column else None
                yield ids, shortcut.predict(texts, self.top_k, self.threshold)

        return answers()
