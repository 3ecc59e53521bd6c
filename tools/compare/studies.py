"""Which heads are compared at which sizes, and what is measured of each."""

from __future__ import annotations

from typing import Any, NamedTuple

from hypdist.model.kinds import HEADS
from tools.compare.search import climb
from tools.compare.trials import Trial, Trials

LEADERS = ("hyperboloid-busemann", "cosine", "linear")
"""The best hyperbolic head on the tuning rows, and the baselines. These get three seeds, and the rest one."""

SEARCHED_AS = {"poincare-busemann": "hyperboloid-busemann", "poincare-pp": "hyperboloid", "pv": "hyperboloid"}
"""Heads that are another's function in other coordinates take the result of its search."""

EVERY_HEAD = (*LEADERS, *(name for name in HEADS if name not in LEADERS))


class Study(NamedTuple):
    task: str
    dim: int
    epochs: int
    heads: tuple[str, ...]
    trials: int
    """Each leader's budget of runs on the tuning rows. Any other head's is two less."""
    seeds: int = 3
    longer: int = 1
    """The reported runs have this many times the epochs of the search."""


STUDIES = (
    *(Study("icd10", dim, 18, EVERY_HEAD, trials=7) for dim in (8, 16, 64)),
    Study("icd10", 8, 18, LEADERS, trials=7, seeds=1, longer=4),
    Study("wordnet", 16, 12, LEADERS, trials=5),
    Study("wordnet", 256, 6, LEADERS, trials=5),
)


def reported(trials: Trials, study: Study, head: str) -> list[dict[str, Any]]:
    """Each seed's result on the held-out rows, with the settings that did best on the tuning rows."""
    searched = Trial(study.task, SEARCHED_AS.get(head, head), study.dim, study.epochs, tune=True)
    budget = study.trials if searched.head in LEADERS else study.trials - 2
    best = climb(lambda point: trials.result(searched._replace(point=point))["p@1"], budget)
    return [
        trials.result(Trial(study.task, head, study.dim, study.epochs * study.longer, best, seed))
        for seed in range(study.seeds if head in LEADERS else 1)
    ]
