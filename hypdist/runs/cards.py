"""An export's model card."""

from __future__ import annotations

import dataclasses
import json

from hypdist.choices import Json
from hypdist.runs.folder import versions
from hypdist.runs.record import Record


def card(record: Record, usage: str) -> str:
    """The text of an export's README.md. `usage` tells how to open the export.

    What users wrote, such as a model's name, appears only in blocks of JSON, so it is never taken for markup.
    """

    def block(content: Json) -> str:
        return "\n".join(
            f"    {line}" for line in json.dumps(content, indent=1, ensure_ascii=False).split("\n")
        )

    model, classes = record.spec.model, record.classes
    data = {"digest": record.spec.data.digest, "rows": classes.rows or None, "classes": len(classes)}
    if record.scores:  # The validation metrics. The card's "Scores" are those that predictions carry.
        metrics = "On the run's validation rows, for these weights.\n\n" + block(record.scores)
    else:
        metrics = "These weights and classes were not evaluated in training."
    if record.calibration:
        about_scores = "They are calibrated.\n\n" + block(dataclasses.asdict(record.calibration))
    else:
        about_scores = "They are the loss's own, and not calibrated. `hypdist calibrate` fits them."
    sections = {
        "Use": usage + " `sha256sum -c SHA256SUMS` checks the files.",
        "Training data": block(data),
        "Metrics": metrics,
        "Scores": about_scores,
        "Settings": block(record.spec.sections()),
        "Versions": block(versions()),
    }
    title = "# A hypdist classifier\n\nIt has the {encoder} encoder and the {head} head.\n".format(
        **model.names
    )
    if record.progress:
        title += f"\nIts training was not finished: these are the weights of {record.progress}.\n"
    return title + "".join(f"\n## {name}\n\n{text}\n" for name, text in sections.items())
