"""Making an index, choosing how hard it searches, and measuring it against the exact ranking."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hypdist.choices import Json
from hypdist.data.batches import Dataset
from hypdist.errors import UsageError
from hypdist.inference.index import queries
from hypdist.inference.index.files import Built
from hypdist.inference.index.host import DeviceTable, host_link
from hypdist.inference.index.queries import Queries
from hypdist.inference.index.scoring import Scorer
from hypdist.inference.index.search import FEW_CLASSES, RANK, Effort, Kind, Lists, Search, faiss
from hypdist.inference.index.tangent import Tangent
from hypdist.inference.ranker import Ranker
from hypdist.model.scores import Evidence, ScoreMap
from hypdist.sharding import peers
from hypdist.terminal import tell, warn

LEAST_RECALL = 0.99
"""The share of the exact ranking's `RANK` best classes that an index must find."""
MOST_SCORE_DIFFERENCE = 0.01
"""The limit on the mean difference between its best score and the exact one."""

_MISSED_BY_LISTS, _MISSED_BY_SHORTLIST = 0.003, 0.001
"""The shares of the best classes that tuning may lose to too few probes, and to too short a shortlist.

Their sum is well under 1 − `LEAST_RECALL`, which leaves a margin for queries that it was not tuned on.
"""
_LEAST_SHORTLIST, _MOST_SHORTLIST = 128, 4096
_SAMPLE_SIZES = (1024, 2048, 4096, 8192, 16384, 32768)
_BATCH_SIZE = 32


class Measurement(NamedTuple):
    """An index's answers, against the exact ones."""

    recall: float
    """The share of the exact `RANK` best classes that it finds. A class with an equal logit counts too."""
    same_best: float
    """The share of queries whose first class has the exact best logit."""
    score_difference: float
    """The mean absolute difference between its best score and the exact one, after the `ScoreMap`."""


def build(ranker: Ranker, datasets: Iterable[Dataset] | None = None) -> Built | None:
    """An index of the ranker's classes; or None, with a warning, if it would miss the targets.

    Half of the queries tune it, and the other half measure it. They are made up unless there are `datasets`.
    """
    faiss()
    if peers.count() > 1:
        raise UsageError(
            "one process must build an index; export without it, and then export that export with an index"
        )
    head, score_map = ranker.model.head, ranker.answerer.score_map
    link, kind = host_link(head.link), Kind.suited_to(head.num_classes, head.dim)
    table = DeviceTable(ranker.model, ranker.mesh)
    asked = Queries.of(
        ranker, queries.made_up(ranker) if datasets is None else queries.given(ranker, datasets)
    )
    if not np.isfinite(asked.logsumexp).all():
        raise UsageError("a query's scores are not finite; look for huge or missing features or weights")
    tuning, held_out = asked.take(slice(0, None, 2)), asked.take(slice(1, None, 2))

    tangent = Tangent.fit(tuning.points, table.take(tuning.ids))
    lists = Lists.of(table, kind, tangent.row_vectors(tuning.points, link))
    search = Search(lists, tangent, link)
    effort = _least_effort(search, tuning, head.num_classes)
    scorer = _least_sample(table, search, effort, tuning, score_map)
    found = _measured(scorer, search.shortlist(held_out.points, *effort), held_out, score_map)

    source = "made-up" if datasets is None else "given"
    result = (
        f"on {len(held_out.ids):,} {source} queries, recall@{RANK} is {found.recall:.3f} and the best score "
        f"differs from the exact one by {found.score_difference:.4f} on average"
    )
    if found.recall < LEAST_RECALL or found.score_difference > MOST_SCORE_DIFFERENCE:
        warn(
            f"no index is written, so the export scores every class: {result}, and an index must reach "
            f"{LEAST_RECALL} and {MOST_SCORE_DIFFERENCE}"
        )
        return None
    tell(f"index: {result}")
    summary: dict[str, Json] = {
        "kind": kind.name,
        **effort._asdict(),
        "sample": len(scorer.sample),
        f"{source} queries": len(held_out.ids),
        f"recall@{RANK}": round(found.recall, 4),
        "same best class": round(found.same_best, 4),
        "mean difference of the best score": round(found.score_difference, 4),
    }
    return Built(lists, tangent, effort, scorer.sample, summary)


def _least_effort(search: Search, tuning: Queries, classes: int) -> Effort:
    """The fewest lists to read, and then the shortest shortlist, that find enough of the best classes."""
    longest = min(classes, _MOST_SHORTLIST)
    # Read lists that hold about `FEW_CLASSES` classes at least, even if the tuning queries need fewer.
    # Real queries may lie further from every class.
    probes = math.ceil(search.kind.lists * min(FEW_CLASSES / classes, 1))
    while True:
        is_found = search.shortlist(tuning.points, longest, probes)[:, None] == tuning.ids[:, :, None]
        if is_found.any(axis=2).mean() >= 1 - _MISSED_BY_LISTS or probes == search.kind.lists:
            break
        probes = min(math.ceil(1.25 * probes), search.kind.lists)
    places = is_found.nonzero()[2]
    needed = 1 + int(np.quantile(places, 1 - _MISSED_BY_SHORTLIST)) if len(places) else longest
    return Effort(min(classes, max(_LEAST_SHORTLIST, needed)), probes)


def _least_sample(
    table: DeviceTable, search: Search, effort: Effort, tuning: Queries, score_map: ScoreMap
) -> Scorer:
    """The scorer with the smallest sample that is within half of `MOST_SCORE_DIFFERENCE`, or the largest."""
    drawn = np.random.default_rng(0).choice(table.classes, min(table.classes, _SAMPLE_SIZES[-1]), False)
    shortlists = search.shortlist(tuning.points, *effort)
    for size in _SAMPLE_SIZES:
        scorer = Scorer(table, search.link, table.classes, drawn[:size])
        if _measured(scorer, shortlists, tuning, score_map).score_difference <= MOST_SCORE_DIFFERENCE / 2:
            break
    return scorer


def _measured(scorer: Scorer, shortlists: np.ndarray, asked: Queries, score_map: ScoreMap) -> Measurement:
    parts = []
    for start in range(0, len(shortlists), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        points = asked.points.take(rows)
        parts.append(scorer.rank(points, shortlists[rows], asked.ids.shape[1], score_map.sharpness))
    log_p, ids, logsumexp = map(np.concatenate, zip(*parts, strict=True))

    # Classes with equal logits are equally right, so compare logits and not ids. Both are rounded alike.
    found, exact = (scorer.table.take(one).logits(asked.points, scorer.link) for one in (ids, asked.ids))
    found[ids < 0] = -np.inf
    no_own_class = np.zeros_like(logsumexp)
    scores = score_map.scores(Evidence(log_p, logsumexp, no_own_class))
    exact_scores = score_map.scores(Evidence(asked.log_p, asked.logsumexp, no_own_class))
    return Measurement(
        recall=float(np.mean(found >= exact.min(axis=1, keepdims=True))),
        same_best=float(np.mean(found[:, 0] >= exact[:, 0])),
        score_difference=float(np.abs(scores - exact_scores)[:, 0].mean()),
    )
