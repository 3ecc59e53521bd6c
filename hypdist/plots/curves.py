"""A run's logged figures against its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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
    """A panel for each of `PANELS` that these lines of metrics.jsonl have."""
    logged = {name for line in lines for name in line}
    panels = {title: names for title, names in PANELS.items() if names[0] in logged}
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(11, 2.7 * rows), layout="constrained")
    for index, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, index, title=title, xlabel="step")
        for name in names:
            steps, values = ([line[key] for line in lines if name in line] for key in ("step", name))
            axes.plot(steps, values, marker="o" * (len(steps) < 20), markersize=4, label=name, clip_on=False)
        axes.set(xlim=(0, 1.02 * lines[-1]["step"]), ylim=(0, 1.08 * axes.dataLim.y1 or 1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if len(names) > 1:
            axes.legend(frameon=False)
    return figure
