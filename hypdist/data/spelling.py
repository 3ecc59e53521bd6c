"""Labels that differ from a class only in their spelling, or that seem to be several labels in one.

Either would give a wrong result without a word, so each is matched or refused. --exact-labels turns that off.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import numpy as np

from hypdist.data.classes import Classes
from hypdist.data.labels import number_of
from hypdist.data.rows import Label, Reading

_SEPARATORS = "|;,"
_REMEDY = "if they are one class, write them alike, and if they are two, pass --exact-labels"


def matched(labels: Sequence[Label], classes: Classes, reading: Reading, where: str) -> list[Label]:
    """The labels as the classes spell them: 7 for 7.0 or 007, and cat for Cat. Unknown ones stay."""
    labels = list(labels)
    if reading.exact_labels or reading.vetted:
        return labels
    for index in np.flatnonzero(classes.ids(labels) < 0):
        label = labels[index]
        if alike := classes.lookalikes(label):
            value = number_of(label)
            # A label with a fraction may be a section number, where 1.10 and 1.1 are different classes.
            has_fraction = value is not None and value != int(value)
            if has_fraction or classes.tells_spellings_apart:
                reading.doubt(f"{where} has the label {label!r}, and the model has {alike[0]!r}; {_REMEDY}")
            labels[index] = alike[0]
        elif reading.label_separator is None:
            for separator in _SEPARATORS:
                parts = _parts(label, separator)
                if parts and (classes.ids(parts) >= 0).all():
                    reading.doubt(_several(where, label, separator))
    return labels


def refuse_doubtful(classes: Classes, reading: Reading, where: str, one_a_row: bool) -> None:
    """Raises if a training file has one class spelled two ways (7 and 7.0), or lists taken for labels (a|b).

    Lists are looked for only with `one_a_row`, which says that each row's label was a whole cell.
    """
    if reading.exact_labels or isinstance(classes.labels, range):
        return
    texts = [label for label in classes.labels if isinstance(label, str)]
    for label in texts:  # A data frame writes 7.0 for 7 once its column has a gap.
        if match := re.fullmatch(r"\+(\d+)|(-?\d+)\.0", label):
            twin = match[1] or match[2]
            if classes.ids([twin])[0] >= 0:
                reading.doubt(f"{where} has the labels {twin} and {label}; {_REMEDY}")
    for separator in _SEPARATORS if one_a_row and reading.label_separator is None else ():
        if joined := _joined(texts, separator):
            reading.doubt(_several(where, joined, separator))


def _parts(label: Label, separator: str) -> list[str]:
    """Empty unless it has several."""
    parts = [part.strip() for part in str(label).split(separator)]
    return parts if len(parts) > 1 and all(parts) else []


def _joined(labels: list[str], separator: str) -> str | None:
    """An example of a label such as a;b, if the labels with this separator seem to be lists. Otherwise None.

    The sign of a list is a bar, or a part that also occurs alone or in another list.
    """
    lists = {label: parts for label in labels if separator in label and (parts := _parts(label, separator))}
    alone = set(labels)
    first = collections.Counter(parts[0] for parts in lists.values())
    later = collections.Counter(part for parts in lists.values() for part in parts[1:])

    def is_list(label: str) -> bool:
        parts = lists[label]
        if separator == "," and ", " in label:  # Names such as "Lyon, France" share their parts too.
            return alone.issuperset(parts) or any(first[part] and later[part] for part in parts)
        return any(part in alone or first[part] + later[part] > 1 for part in parts)

    found = list(lists) if separator == "|" else list(filter(is_list, lists))
    # Among very many classes, a few such names are chance.
    return found[0] if found and len(found) >= max(len(lists) / 2, len(labels) / 1000) else None


def _several(where: str, label: Label, separator: str) -> str:
    return (
        f"{where}: the label {label!r:.80} seems to be several; pass --label-separator '{separator}', or "
        "--exact-labels if it is one"
    )
