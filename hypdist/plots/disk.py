"""Draws a model's classes as dots on the Poincaré disk."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Sequence

import jax
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle

from hypdist.data.rows import Label
from hypdist.inference.ranker import Ranker
from hypdist.plots.places import on_disk, places

MOST_CLASSES = 20_000  # With more classes than this, a random sample is drawn.
MOST_NAMES = 24  # At most this many dots have their label written beside them.
LONGEST_NAME = 28  # A label with more characters is cut short.

# The colours of the hierarchy's branches, in order of use: tab20's dark colours, its light ones, the darkest
# shade of each hue in tab20b, and black. Greys (r = g = b) are left out, since grey marks all other classes.
_TAB20 = matplotlib.color_sequences["tab20"]
_TAB20B = matplotlib.color_sequences["tab20b"]
_TAB20_WITHOUT_GREYS = [rgb for rgb in (*_TAB20[::2], *_TAB20[1::2]) if len(set(rgb)) > 1]
_COLOURS = [*map(matplotlib.colors.to_hex, (*_TAB20_WITHOUT_GREYS, *_TAB20B[::4])), "black"]
_OTHERS_COLOUR = "silver"


def draw(ranker: Ranker) -> Figure:
    """Draws a dot for each class, where `places` puts it, and labels the commonest classes.

    With a hierarchy, a dot's colour shows the main branch that its class is in, such as animal or plant; see
    `Hierarchy.tops`. The legend calls a branch a "top-level ancestor".
    """
    record = ranker.record
    total = len(record.classes)
    ids = np.sort(np.random.default_rng(0).choice(total, min(total, MOST_CLASSES), replace=False))
    labels = [record.classes.labels[i] for i in ids.tolist()]
    with jax.set_mesh(ranker.mesh):
        class_places = places(ranker.model.head, ids, ranker.model.c())
    branches = record.hierarchy.tops(labels) if record.hierarchy else []
    points, projection_note = on_disk(class_places, branches)

    figure = Figure(figsize=(9 if any(branches) else 7.2, 7.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-1.04, 1.04), ylim=(-1.04, 1.04), aspect="equal")
    axes.set_axis_off()
    axes.add_patch(Circle((0, 0), 1, fill=False, color="0.2"))
    # Rings at hyperbolic radius ρ = 1, 2 and 3, which is tanh(ρ / 2) on the disk.
    for radius in np.tanh(np.arange(1, 4) / 2):
        axes.add_patch(Circle((0, 0), radius, fill=False, color="0.88", linewidth=0.7, zorder=0))

    colours = [_COLOURS[0]] * len(ids)  # One colour for all, unless some drawn class is in a branch.
    if any(branches):
        colours = _colour_and_add_legend(figure, branches)
    order = np.random.default_rng(0).permutation(len(ids))  # So that no colour covers the others.
    size = np.clip(30_000 / len(ids), 3, 40)
    x, y = points[order].T
    axes.scatter(x, y, s=size, c=[colours[i] for i in order], linewidths=0, alpha=0.8)
    # The commonest classes are labelled first. If their counts are unknown, the order is random.
    counts = record.classes.counts
    label_order = order if counts is None else np.argsort(-counts[ids], kind="stable")
    _write_labels(axes, points[label_order], [labels[i] for i in label_order])

    count = (
        f"{total:,} classes" if total == len(ids) else f"{len(ids):,} of {total:,} classes, drawn at random"
    )
    figure.suptitle(f"{count}: {record.spec.model.names['head']} head, dim {record.spec.model.head.dim}")
    caption = f"{class_places.meaning} {projection_note} The rings lie at radius 1, 2 and 3."
    figure.supxlabel(textwrap.fill(caption, 105), fontsize=9, color="0.3")
    return figure


def _colour_and_add_legend(figure: Figure, branches: Sequence[str | None]) -> list[str]:
    """Returns each class's colour, given its branch, and adds the legend to `figure`.

    The largest branches get a colour each, until the colours run out. All other classes are grey.
    """
    sizes = collections.Counter(branch for branch in branches if branch is not None)
    colours = dict(zip((branch for branch, _ in sizes.most_common()), _COLOURS, strict=False))
    entries = [(f"{_label_text(branch)} ({sizes[branch]:,})", colour) for branch, colour in colours.items()]
    if others := sum(branch not in colours for branch in branches):
        entries.append((f"all others ({others:,})", _OTHERS_COLOUR))
    figure.legend(
        [Line2D([], [], marker="o", linestyle="", color=colour) for _, colour in entries],
        [text for text, _ in entries],
        loc="outside right center",
        title="Top-level ancestor",
        frameon=False,
        fontsize=9,
    )
    return [colours.get(branch, _OTHERS_COLOUR) if branch else _OTHERS_COLOUR for branch in branches]


def _write_labels(axes: Axes, points: np.ndarray, labels: Sequence[Label]) -> None:
    """Writes up to `MOST_NAMES` labels, each on the side of its dot that faces the centre.

    It tries the first 500 in order, and skips any that would overlap a label already written.
    """
    # The text's size is an estimate, in the disk's coordinates.
    margin, character_width, line_height = 0.04, 0.021, 0.06
    taken: list[tuple[float, float, float]] = []  # The (left, right, y) of each label written.
    for (x, y), label in zip(points[:500], labels, strict=False):
        text = _label_text(label)
        width = margin + character_width * len(text)
        left, right = (x - width, x) if x > 0 else (x, x + width)
        has_room = all(
            abs(y - other_y) > line_height or right < other_left or other_right < left
            for other_left, other_right, other_y in taken
        )
        if len(taken) < MOST_NAMES and has_room:
            taken.append((left, right, y))
            axes.plot(x, y, "o", markersize=3.5, markerfacecolor="none", color="black", markeredgewidth=0.7)
            axes.annotate(
                text,
                (x, y),
                xytext=(-5 if x > 0 else 5, 0),
                textcoords="offset points",
                ha="right" if x > 0 else "left",
                va="center",
                fontsize=8,
                bbox={"facecolor": "white", "alpha": 0.75, "pad": 1, "linewidth": 0},
            )


def _label_text(label: Label) -> str:
    """The label as it is drawn: on one line, and at most `LONGEST_NAME` characters long."""
    # Control characters, which sort before the space, would make an SVG file unreadable.
    text = "".join(" " if character < " " else character for character in str(label))
    return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 1] + "…"
