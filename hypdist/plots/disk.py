"""The classes on the Poincaré disk."""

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

MOST_CLASSES, MOST_NAMES, LONGEST_NAME = 20_000, 24, 28

_PAIRS, _SHADES = matplotlib.color_sequences["tab20"], matplotlib.color_sequences["tab20b"]
_UNGREY = [colour for colour in (*_PAIRS[::2], *_PAIRS[1::2]) if len(set(colour)) > 1]
_COLOURS = [*map(matplotlib.colors.to_hex, (*_UNGREY, *_SHADES[::4])), "black"]
_REST = "silver"


def draw(ranker: Ranker) -> Figure:
    record = ranker.record
    total = len(record.classes)
    ids = np.sort(np.random.default_rng(0).choice(total, min(total, MOST_CLASSES), replace=False))
    labels = [record.classes.labels[i] for i in ids.tolist()]
    with jax.set_mesh(ranker.mesh):
        found = places(ranker.model.head, ids, ranker.model.c())
    tops = record.hierarchy.tops(labels) if record.hierarchy else []
    points, lost = on_disk(found, tops)

    figure = Figure(figsize=(9 if any(tops) else 7.2, 7.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-1.04, 1.04), ylim=(-1.04, 1.04), aspect="equal")
    axes.set_axis_off()
    axes.add_patch(Circle((0, 0), 1, fill=False, color="0.2"))
    for radius in np.tanh(np.arange(1, 4) / 2):
        axes.add_patch(Circle((0, 0), radius, fill=False, color="0.88", linewidth=0.7, zorder=0))

    colours = _coloured(figure, tops) if any(tops) else _COLOURS[:1] * len(ids)
    order = np.random.default_rng(0).permutation(len(ids))  # So that no colour covers the others.
    size = np.clip(30_000 / len(ids), 3, 40)
    x, y = points[order].T
    axes.scatter(x, y, s=size, c=[colours[i] for i in order], linewidths=0, alpha=0.8)
    commonest = (
        order if record.classes.counts is None else np.argsort(-record.classes.counts[ids], kind="stable")
    )
    _name(axes, points[commonest], [labels[i] for i in commonest])

    count = (
        f"{total:,} classes" if total == len(ids) else f"{len(ids):,} of {total:,} classes, drawn at random"
    )
    figure.suptitle(f"{count}: {record.spec.model.names['head']} head, dim {record.spec.model.head.dim}")
    caption = f"{found.meaning} {lost} The rings lie at radius 1, 2 and 3."
    figure.supxlabel(textwrap.fill(caption, 105), fontsize=9, color="0.3")
    return figure


def _coloured(figure: Figure, tops: Sequence[str | None]) -> list[str]:
    """Each class's colour, by its top-level ancestor. It adds the legend."""
    sizes = collections.Counter(top for top in tops if top is not None)
    colours = dict(zip((top for top, _ in sizes.most_common()), _COLOURS, strict=False))
    entries = [(f"{_shown(top)} ({sizes[top]:,})", colour) for top, colour in colours.items()]
    if rest := sum(top not in colours for top in tops):
        entries.append((f"all others ({rest:,})", _REST))
    figure.legend(
        [Line2D([], [], marker="o", linestyle="", color=colour) for _, colour in entries],
        [text for text, _ in entries],
        loc="outside right center",
        title="Top-level ancestor",
        frameon=False,
        fontsize=9,
    )
    return [colours.get(top, _REST) if top else _REST for top in tops]


def _name(axes: Axes, points: np.ndarray, labels: Sequence[Label]) -> None:
    """Writes the first labels that find room, each on the side of its dot that faces the centre."""
    taken: list[tuple[float, float, float]] = []
    for (x, y), label in zip(points[:500], labels, strict=False):
        text = _shown(label)
        left, right = sorted((x, x + (-1 if x > 0 else 1) * (0.04 + 0.021 * len(text))))
        if len(taken) < MOST_NAMES and all(abs(y - at) > 0.06 or right < a or b < left for a, b, at in taken):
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


def _shown(label: Label) -> str:
    """On one line, and short. A control character would make an SVG file unreadable."""
    text = "".join(" " if character < " " else character for character in str(label))
    return text if len(text) <= LONGEST_NAME else text[: LONGEST_NAME - 1] + "…"
