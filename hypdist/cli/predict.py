"""`hypdist predict`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator

from hypdist.cli.arguments import Answering, Trained
from hypdist.cli.reporting import write_result
from hypdist.config.settings import values_of
from hypdist.data.rows import Label, Row, kind_of
from hypdist.errors import UsageError, require_fraction, require_positive

_SMALL = 2**20
"""Bytes."""

Answers = Iterator[tuple[list[Row], Iterable[tuple[list[Label], list[float]]]]]
"""Groups of rows, with the labels and scores of those that are not blank."""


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
        for rows, predictions in self._by_shortcut() or self._on_devices():
            answers, found = [], iter(predictions)
            for row in rows:
                labels, scores = ([], []) if row.content is None else next(found)
                known_as = {"id": row.id} if self.id_column or row.id is not None else {}
                answers.append(known_as | {"labels": labels, "scores": scores})
            write_result("\n".join(map(encode, answers)))

    def _on_devices(self) -> Answers:
        ranker = self.load()
        for rows, dataset in self.inputs(ranker).parts_of(self.file, labelled=False):
            yield rows, [] if dataset is None else [*ranker.predict([dataset], self.top_k, self.threshold)]

    def _by_shortcut(self) -> Answers | None:
        """For a pipe or a small file, starting JAX would take longer than all the rest."""
        from hypdist.data import files, formats
        from hypdist.inference.shortcut import Shortcut

        plain = not self.cache and values_of(Trained, self) == values_of(
            Trained, Trained(run_dir=self.run_dir)
        )
        small = self.file == files.STDIN or (self.file.is_file() and self.file.stat().st_size < _SMALL)
        if not (plain and small and (shortcut := Shortcut.of(self.run_dir))):
            return None

        def answers() -> Answers:
            reading = dataclasses.replace(self.reading(shortcut.reading), takes="text")
            for rows in files.as_available(formats.read(self.file, reading, labelled=False), 256):
                contents = [row.content for row in rows if row.content is not None]
                if contents and (kind := kind_of(contents[0])) != "text":
                    raise UsageError(f"{self.file} holds {kind} features, and this model takes texts")
                texts = [text.encode(errors="replace").decode() for text in contents]  # As a corpus has them.
                yield rows, shortcut.predict(texts, self.top_k, self.threshold) if texts else []

        return answers()
