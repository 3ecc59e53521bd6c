"""Ranking metrics, summed batch by batch."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import numpy as np

from hypdist.choices import RANKS
from hypdist.data.batches import Dataset
from hypdist.data.classes import Classes
from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Label
from hypdist.errors import UsageError
from hypdist.inference.answers import Candidates

_FREQUENCIES = {"0": (0, 1), "1-9": (1, 10), "10-99": (10, 100), "100+": (100, np.inf)}


def inverse_propensity(counts: np.ndarray, rows: int, a: float = 0.55, b: float = 1.5) -> np.ndarray:
    """Of Jain, Prabhu and Varma (2016), for labels that were in `counts` of `rows` training rows."""
    return 1 + (np.log(rows) - 1) * ((b + 1) / (counts + b)) ** a


def hits_of(dataset: Dataset, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Which of these rows' class ids, (rows, k), are among their labels."""
    owners, entries = dataset.labels.entries(rows)
    truths = dataset.class_ids[dataset.labels.values[entries]]
    labels, places = np.nonzero((truths[:, None] == ids[owners]) & (truths[:, None] >= 0))
    hits = np.zeros(ids.shape, bool)
    hits[owners[labels], places] = True
    return hits


def are_right(
    dataset: Dataset, rows: np.ndarray, found: Candidates, hierarchy: Hierarchy | None
) -> np.ndarray:
    """A class is right if it is a label of its row. A node is right if it is one, or lies above one."""
    right = hits_of(dataset, rows[found.rows], found.answers[:, None])[:, 0]
    if hierarchy is not None and (is_node := found.answers < 0).any():
        pairs = found.rows[is_node] * len(hierarchy.names) + ~found.answers[is_node]
        right[is_node] = np.isin(pairs, _true_nodes(hierarchy, dataset, rows))
    return right


def _true_nodes(hierarchy: Hierarchy, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """`_with_ancestors` of these rows' labels."""
    owners, entries = dataset.labels.entries(rows)
    names = dataset.labels.values[entries].tolist()
    return _with_ancestors(hierarchy, owners, hierarchy.nodes(dataset.names[name] for name in names))


def _with_ancestors(hierarchy: Hierarchy, owners: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Each owner with its nodes and all above them, as owner × the count of nodes + node. −1 is no node."""
    sources, above, _ = hierarchy.climb(nodes[nodes >= 0])
    return np.unique(owners[nodes >= 0][sources].astype(np.int64) * len(hierarchy.names) + above)


def require_known(labels: Collection[Label], classes: Classes, where: str) -> None:
    """Several labels, of which none is a class, come from the wrong column or the wrong model."""
    if len(labels) > 1 and (classes.ids(list(labels)) < 0).all():
        raise UsageError(
            f"no label of {where} is a class of this model: they have {min(map(str, labels))!r:.60}, and it "
            f"has {classes.labels[0]!r:.60}. Check their column, or for new classes use eval --open-set"
        )


class Metrics:
    """Each is a ratio of two sums. docs/training.md defines them."""

    def __init__(
        self,
        classes: Classes,
        hierarchy: Hierarchy | None,
        propensity: tuple[float, ...] = (),
        ranks: Sequence[int] = RANKS,
    ) -> None:
        """`propensity` is A and B, where they are not the usual ones."""
        self._classes, self._hierarchy, self._propensity = classes, hierarchy, propensity
        self._ranks = sorted(set(ranks))
        self._ratios: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        self._counts = collections.Counter({"examples": 0, "unseen_labels": 0, "unlabelled": 0})
        self._knows_a_label = False
        self._some_labels: set[Label] = set()

    def add(self, dataset: Dataset, rows: np.ndarray, ranked: np.ndarray) -> None:
        """`ranked` has the best class ids for each of these rows of `dataset`, which all have a label."""
        sizes, (owners, entries) = dataset.labels.lengths(rows), dataset.labels.entries(rows)
        names = dataset.labels.values[entries]
        labels = dataset.class_ids[names]
        known = self._classes.counts is not None
        counts = np.where(labels >= 0, 1 if self._classes.counts is None else self._classes.counts[labels], 0)
        untrained = (labels >= 0) & (counts == 0) & self._classes.has_text[labels]
        labels[(counts == 0) & ~untrained] = -2  # A ranking is filled up with −1.
        if self._classes.texts is not None:
            self._counts.update(labels_without_rows=int(untrained.sum()))
        if dataset.excluded is not None:
            self._counts.update(excluded_pairs=int(dataset.excluded.lengths(rows).sum()))
        self._counts.update(examples=len(rows), unseen_labels=int(np.sum(labels < 0)))
        self._knows_a_label |= bool((dataset.class_ids[names] >= 0).any())
        if not self._knows_a_label:
            self._some_labels.update(dataset.names[name] for name in names)
        matches = labels[:, None] == ranked[owners]
        rank = np.where(matches.any(axis=1), matches.argmax(axis=1), np.inf)  # Of each label, from 0.
        weights = inverse_propensity(counts, max(self._classes.rows, 3), *self._propensity)
        heaviest = weights[np.lexsort((-weights, owners))]
        places = entries - dataset.labels.starts[rows][owners]

        for k in self._ranks:
            hits = rank < k
            ideal = np.cumsum(1 / np.log2(np.arange(min(k, sizes.max())) + 2))[np.minimum(sizes, k) - 1]
            self._ratios[f"p@{k}"] += hits.sum() / k, len(rows)
            self._ratios[f"r@{k}"] += np.sum(np.bincount(owners, hits) / sizes), len(rows)
            self._ratios[f"ndcg@{k}"] += np.sum(hits / np.log2(rank + 2) / ideal[owners]), len(rows)
            if known:
                self._ratios[f"psp@{k}"] += np.sum(hits * weights), heaviest[places < k].sum()
        for name, (low, high) in _FREQUENCIES.items() if known else ():
            among = (labels >= 0) & (low <= counts) & (counts < high)
            self._ratios[f"accuracy/{name}"] += (
                np.sum(among & (rank < np.minimum(sizes[owners], max(RANKS)))),
                among.sum(),
            )
        if self._hierarchy is not None:
            self._add_levels(self._hierarchy, dataset, rows, ranked[:, 0])
            wrong = np.bincount(owners, rank == 0) == 0
            truths = self._hierarchy.nodes(dataset.names[i] for i in names[wrong[owners]])
            owners = (np.cumsum(wrong) - 1)[owners[wrong[owners]]]
            guesses = self._hierarchy.nodes(self._classes.labels[i] for i in ranked[wrong, 0])[owners]
            placed, nearest = (truths >= 0) & (guesses >= 0), np.full(wrong.sum(), np.inf)
            np.minimum.at(nearest, owners[placed], self._hierarchy.distances(truths[placed], guesses[placed]))
            measured = np.isfinite(nearest)
            self._ratios["tree_distance"] += nearest[measured].sum(), measured.sum()
            self._counts.update(mistakes_outside_hierarchy=int(np.sum(~measured)))

    def _add_levels(self, hierarchy: Hierarchy, dataset: Dataset, rows: np.ndarray, best: np.ndarray) -> None:
        """A row counts at each level that its labels reach, and is right if its best class shares a node."""
        count, levels = len(hierarchy.names), int(hierarchy.depths.max()) + 1
        truths = _true_nodes(hierarchy, dataset, rows)
        nodes = np.where(best >= 0, hierarchy.nodes(self._classes.labels[i] for i in best.tolist()), -1)
        shared = np.intersect1d(truths, _with_ancestors(hierarchy, np.arange(len(rows)), nodes))

        def rows_at_each_level(pairs: np.ndarray) -> np.ndarray:
            distinct = np.unique(pairs // count * levels + hierarchy.depths[pairs % count])
            return np.bincount(distinct % levels, minlength=levels)

        for level, counts in enumerate(
            zip(rows_at_each_level(shared), rows_at_each_level(truths), strict=True)
        ):
            self._ratios[f"level_accuracy/{level}"] += counts

    def skip(self, unlabelled: int) -> None:
        self._counts.update(unlabelled=unlabelled)

    def result(self) -> dict[str, float]:
        if not self._counts["examples"]:
            raise UsageError("no row to evaluate on has a label")
        if not self._knows_a_label:
            require_known(self._some_labels, self._classes, "the rows to evaluate on")
        order = ("p@", "r@", "nd", "ps", "ac", "le", "tr")
        names = sorted(self._ratios, key=lambda name: order.index(name[:2]))
        sums = ((name, self._ratios[name]) for name in names)
        return {name: float(total / count) for name, (total, count) in sums if count} | dict(self._counts)
