"""An export's model card."""

from __future__ import annotations

import dataclasses
import json
import re

from hypdist.choices import Json
from hypdist.runs.folder import versions
from hypdist.runs.record import Record

_ABOUT_INDEX = (
    "Predictions score a shortlist of the classes, unless you pass `--exact`. These are the index's "
    "settings, and its answers against the exact ones, on queries that it was not tuned on."
)


def card(record: Record, usage: str, index: dict[str, Json] | None = None) -> str:
    """The text of an export's README.md. `usage` tells how to open the export, and `index` about its index.

    What users wrote, such as a model's name, appears only in blocks of JSON, so it is never taken for markup.
    """
    model, classes = record.spec.model, record.classes
    data = {"digest": record.spec.data.digest, "rows": classes.rows or None, "classes": len(classes)}
    if record.scores:  # The validation metrics. The card's "Scores" are those that predictions carry.
        metrics = "On the run's validation rows, for these weights.\n\n" + _block(record.scores)
    else:
        metrics = "These weights and classes were not evaluated in training."
    sections = {
        "Use": usage + " `sha256sum -c SHA256SUMS` checks the files.",
        "Training data": _block(data),
        "Metrics": metrics,
        "Scores": _about_scores(record),
        **({"Index": f"{_ABOUT_INDEX}\n\n{_block(index)}"} if index else {}),
        "Settings": _block(record.spec.sections()),
        "Versions": _block(versions()),
    }
    title = "# A hypdist classifier\n\nIt has the {encoder} encoder and the {head} head.\n".format(
        **model.names
    )
    if record.progress:
        title += f"\nIts training was not finished: these are the weights of {record.progress}.\n"
    return title + "".join(f"\n## {name}\n\n{text}\n" for name, text in sections.items())


def with_new_scores(text: bytes, record: Record) -> bytes:
    """A card with its section on scores rewritten, or added. The rest stays, as people edit their cards."""
    section = f"## Scores\n\n{_about_scores(record)}\n\n".encode()
    found = re.search(rb"(?ms)^## Scores\s*$.*?(?=^#|\Z)", text)
    return text[: found.start()] + section + text[found.end() :] if found else text + b"\n" + section


def _about_scores(record: Record) -> str:
    if record.calibration:
        return "They are calibrated.\n\n" + _block(dataclasses.asdict(record.calibration))
    return "They are the loss's own, and not calibrated. `hypdist calibrate` fits them."


def _block(content: Json) -> str:
    return "\n".join(f"    {line}" for line in json.dumps(content, indent=1, ensure_ascii=False).split("\n"))
