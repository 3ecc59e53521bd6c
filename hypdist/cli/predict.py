"""`hypdist predict`."""

from __future__ import annotations

import dataclasses
import json

from hypdist.cli.arguments import Answering
from hypdist.cli.reporting import write_result
from hypdist.errors import require_fraction, require_positive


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
        ranker, encode = self.load(), json.JSONEncoder(ensure_ascii=False, default=str).encode
        for dataset in self.questions(ranker):
            answers = [one._asdict() for one in ranker.predict([dataset], self.top_k, self.threshold)]
            if dataset.ids is not None:
                answers = [{"id": one} | answer for one, answer in zip(dataset.ids, answers, strict=True)]
            write_result("\n".join(map(encode, answers)))
