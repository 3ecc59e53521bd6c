"""`hypdist predict`."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hypdist.cli.arguments import Answering, Ranking, Trained
from hypdist.cli.reporting import write_result
from hypdist.config.settings import values_of
from hypdist.data.rows import Reading, Row, kind_of
from hypdist.errors import UsageError, require_fraction, require_positive

if TYPE_CHECKING:
    from hypdist.inference.answers import Answerer, Prediction

_SMALL_FILE_BYTES = 2**20
"""A file below this size may be answered without JAX; see `Predict._by_shortcut`."""


class _Source(NamedTuple):
    """Predictions and what is needed to write them, from either `_on_devices` or `_by_shortcut`."""

    answerer: Answerer
    class_texts: Callable[[], Sequence[str] | None]
    """Fetches each class's text. Only --output needs them, so they are not read otherwise."""
    groups: Iterator[tuple[list[Row], Iterable[Prediction]]]
    """Rows, with the predictions for those that are not blank."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(Answering, Ranking):
    """Write a JSON line for each row or line of text, with its best labels and their probabilities."""

    top_k: int = 5
    """How many labels to give."""
    threshold: float = 0.0
    """Of those, give only the ones with at least this probability."""
    output: Path | None = None
    """A new .csv, .tsv, .parquet or .jsonl file, which gets the input's columns beside the answers."""

    def reading(self, trained: Reading) -> Reading:
        return dataclasses.replace(super().reading(trained), keep_columns=self.output is not None)

    def run(self) -> None:
        from hypdist.inference import output

        require_positive(top_k=self.top_k)
        require_fraction(threshold=self.threshold)
        peers = sys.modules.get("hypdist.sharding.peers")  # Importing it would import JAX.
        is_leader = not peers or peers.index() == 0
        if self.output and is_leader:
            output.require_new(self.output)
        answerer, class_texts, groups = self._by_shortcut() or self._on_devices()
        texts = class_texts() if self.output else None
        names = None
        if texts:
            names = {label: text for label, text in zip(answerer.labels, texts, strict=True) if text}
        top_k = min(self.top_k, len(answerer.labels))
        layout = output.Layout(top_k, has_decision=answerer.rule is not None, names=names)
        answered = (_with_blanks(rows, predictions) for rows, predictions in groups)
        if not self.output:
            for group in answered:
                lines = (self._id(row) | layout.nested(prediction) for row, prediction in group)
                write_result("\n".join(map(output.json_line, lines)))
        elif is_leader:
            output.write(self.output, answered, layout)
        else:
            # Only the leader writes, but the ranking is sharded, so every process must run all of it.
            collections.deque(answered, maxlen=0)

    def _id(self, row: Row) -> dict[str, object]:
        return {"id": row.id} if self.id_column or row.id is not None else {}

    def _on_devices(self) -> _Source:
        ranker = self.load()
        groups = (
            (rows, ranker.predict([] if dataset is None else [dataset], self.top_k, self.threshold))
            for rows, dataset in self.inputs(ranker).parts_of(self.file, labelled=False)
        )
        return _Source(ranker.answerer, lambda: ranker.record.classes.texts, groups)

    def _by_shortcut(self) -> _Source | None:
        """Predicts with NumPy alone, from the `Shortcut` that an export of a small text model includes.

        For a pipe or a small file, starting JAX would take longer than all the rest. Returns None if the
        file is large, there is no shortcut, an index is to be used, or the user gave an option for loading or
        placing the model.
        """
        from hypdist.data import files, formats
        from hypdist.inference.shortcut import Shortcut

        defaults = values_of(Trained, Trained(run_dir=self.run_dir))
        has_defaults = not self.cache and values_of(Trained, self) == defaults
        small = self.file == files.STDIN or (
            self.file.is_file() and self.file.stat().st_size < _SMALL_FILE_BYTES
        )
        uses_index = not self.exact and (self.run_dir / "index.json").exists()
        if uses_index or not (has_defaults and small and (shortcut := Shortcut.of(self.run_dir))):
            return None

        def groups() -> Iterator[tuple[list[Row], Iterable[Prediction]]]:
            reading = dataclasses.replace(self.reading(shortcut.reading), takes="text")
            for rows in files.as_available(formats.read(self.file, reading, labelled=False), 256):
                contents = [row.content for row in rows if row.content is not None]
                if contents and (kind := kind_of(contents[0])) != "text":
                    raise UsageError(f"{self.file} holds {kind} features, and this model takes texts")
                # Replaces what UTF-8 cannot encode, as `Corpus` does, so that both paths see the same text.
                texts = [text.encode(errors="replace").decode() for text in contents]
                yield rows, shortcut.predict(texts, self.top_k, self.threshold) if texts else []

        return _Source(shortcut.answerer, shortcut.class_texts, groups())


def _with_blanks(rows: list[Row], predictions: Iterable[Prediction]) -> list[tuple[Row, Prediction]]:
    """Each row with its prediction, which for a blank row is empty."""
    from hypdist.inference.answers import Prediction

    found = iter(list(predictions))
    return [(row, Prediction([], []) if row.content is None else next(found)) for row in rows]
