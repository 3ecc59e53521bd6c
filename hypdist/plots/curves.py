"""Learning curves: a run's logged metrics, plotted against the step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Each panel's title, and the names in metrics.jsonl of the metrics that it shows.
PANELS = {
    "Training loss": ("loss",),
    "Validation": ("valid/p@1", "valid/r@5"),
    "Tree distance of mistakes": ("valid/tree_distance",),
    "Feature radius": ("radius",),
    "Share of features capped": ("capped",),
    "Curvature c": ("c",),
    "Gradient norm": ("gradient_norm",),
    "Examples a second": ("examples_per_second",),
    "Share of time waiting for data": ("data_wait",),
}


def draw(lines: Sequence[Mapping[str, float]]) -> Figure:
    """Draws those of `PANELS` whose metrics were logged.

    `lines` holds the parsed lines of metrics.jsonl, sorted by step. Each has a "step" and some metrics.
    """
    logged = {name for line in lines for name in line}
    panels = {title: names for title, names in PANELS.items() if names[0] in logged}
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 2.7 * rows), layout="constrained")
    for index, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, index, title=title, xlabel="step")
        for name in names:
            steps = [line["step"] for line in lines if name in line]
            values = [line[name] for line in lines if name in line]
            marker = "o" if len(steps) < 20 else ""
            axes.plot(steps, values, marker=marker, markersize=4, label=name, clip_on=False)
        highest = axes.dataLim.y1
        y_limit = 1.08 * highest if highest != 0 else 1
        axes.set(xlim=(0, 1.02 * lines[-1]["step"]), ylim=(0, y_limit))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if len(names) > 1:
            axes.legend(frameon=False)
    return figure
