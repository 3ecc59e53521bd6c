"""`hypdist predict`."""

from __future__ import annotations

import dataclasses
import json
import sys

from hypdist.cli.arguments import File, Run
from hypdist.data.tsv import read_texts
from hypdist.errors import require_positive
from hypdist.training import load
from hypdist.training.config import Placement


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(Placement):
    """Write a JSON line for each text, with its best labels and their probabilities."""

    run_dir: Run
    """The run folder."""
    file: File
    """A tab-separated file with a `text` column, or one text a line; - for standard input."""
    top_k: int = 5
    """How many labels to give."""

    def run(self) -> None:
        require_positive(top_k=self.top_k)
        texts = read_texts(self.file)
        for prediction in load(self.run_dir, mesh=self.make_mesh()).predict(texts, self.top_k):
            line = json.dumps(prediction._asdict(), ensure_ascii=False)
            sys.stdout.buffer.write(f"{line}\n".encode())  # JSON is UTF-8 in any locale.
