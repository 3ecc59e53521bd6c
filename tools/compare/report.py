"""The comparison's tables and its plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tools.compare.studies import LEADERS, SEARCHED_AS, Study
from tools.timing import print_table

Results = Mapping[str, Sequence[Mapping[str, Any]]]
"""Each head's result for each seed."""

TITLES = {"icd10": "ICD-10-CM", "wordnet": "WordNet"}


def _mean(seeds: Sequence[Mapping[str, Any]], name: str) -> float:
    return float(np.mean([seed[name] for seed in seeds]))


def print_study(study: Study, results: Results, seconds: Mapping[str, float]) -> None:
    def row(head: str) -> list[str]:
        seeds, top1 = results[head], [100 * seed["p@1"] for seed in results[head]]
        return [
            head,
            f"{np.mean(top1):.1f}" + f" ({min(top1):.1f}–{max(top1):.1f})" * (len(seeds) > 1),
            f"{100 * _mean(seeds, 'r@5'):.1f}",
            f"{_mean(seeds, 'tree_distance'):.2f}" if all("tree_distance" in seed for seed in seeds) else "",
            f"{seeds[0]['table_bytes']:,}",
            f"{1e3 * seconds[head]:.1f}" if seconds else "",
            f"{seeds[0]['logit_scale']:.3g}",
            f"{seeds[0]['learning_rate']:g}",
        ]

    print_table(
        f"{TITLES[study.task]}, dim {study.dim}, {study.epochs * study.longer} epochs",
        ["Head", "Top-1", "Top-5", "Tree distance", "Table bytes", "Step, ms", "Logit scale", "Rate"],
        map(row, sorted(results, key=lambda head: -_mean(results[head], "p@1"))),
    )


def plot(results: Mapping[Study, Results], path: Path) -> None:
    """Top-1 against dim, for each task. Heads that repeat another's function are left out."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.9), layout="constrained")
    lines: dict[str, Any] = {}
    tasks = list(dict.fromkeys(study.task for study in results))
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        by_dim = {
            study.dim: found for study, found in results.items() if (study.task, study.longer) == (task, 1)
        }
        heads = [head for head in next(iter(by_dim.values())) if head not in SEARCHED_AS]
        for index, head in enumerate(heads):
            (lines[head],) = axes.plot(
                list(by_dim),
                [100 * _mean(found[head], "p@1") for found in by_dim.values()],
                "--s" if head in ("linear", "cosine") else "-o",
                color=lines[head].get_color() if head in lines else f"C{index}",
                linewidth=2.2 if head in LEADERS else 1,
                markersize=6 if head in LEADERS else 3,
            )
        axes.set(title=TITLES[task], xscale="log", xlabel="dim", ylabel="top-1 on held-out rows, %")
        axes.set_xticks(list(by_dim), list(map(str, by_dim)))
        axes.minorticks_off()
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines, loc="outside right center", title="Dashed: Euclidean", frameon=False)
    figure.savefig(path, dpi=110)
