"""`hypdist predict`."""

from __future__ import annotations

import dataclasses
import json

from hypdist.cli.arguments import Flag, Scoring
from hypdist.cli.reporting import write_result
from hypdist.errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(Scoring):
    """Write a JSON line for each row or plain line, with its best labels and their probabilities."""

    top_k: int = 5
    """How many labels to give."""
    keep_blank: Flag = False
    """Answer blank lines too, as empty texts."""

    def run(self) -> None:
        require_positive(top_k=self.top_k)
        ranker = self.load()
        for dataset in self.datasets(ranker, labelled=False, keep_blank=self.keep_blank):
            predictions = ranker.predict([dataset], self.top_k)
            write_result("\n".join(json.dumps(one._asdict(), ensure_ascii=False) for one in predictions))
