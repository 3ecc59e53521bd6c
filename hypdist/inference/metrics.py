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
"""The groups of `accuracy/…`: labels that at least `low` and fewer than `high` training rows had."""
_ORDER = ("p@", "r@", "nd", "ps", "ac", "le", "tr")
"""The order in which the metrics are reported, by the first two characters of their names."""


def inverse_propensity(counts: np.ndarray, rows: int, a: float = 0.55, b: float = 1.5) -> np.ndarray:
    """Of Jain, Prabhu and Varma (2016), for labels that were in `counts` of `rows` training rows."""
    return 1 + (np.log(rows) - 1) * ((b + 1) / (counts + b)) ** a


def hits_of(dataset: Dataset, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Which of these rows' class ids, (rows, k), are among their labels."""
    # For each true label: `owners` has its row's position in `rows`, and `truths` its class id, or −1.
    owners, entries = dataset.labels.entries(rows)
    truths = dataset.class_ids[dataset.labels.values[entries]]
    matched, places = np.nonzero((truths[:, None] == ids[owners]) & (truths[:, None] >= 0))
    hits = np.zeros(ids.shape, bool)
    hits[owners[matched], places] = True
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
    """The nodes at or above each row's labels, as the (row, node) pairs of `_with_ancestors`."""
    owners, entries = dataset.labels.entries(rows)
    names = dataset.labels.values[entries].tolist()
    return _with_ancestors(hierarchy, owners, hierarchy.nodes(dataset.names[name] for name in names))


def _with_ancestors(hierarchy: Hierarchy, owners: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The distinct (row, node) pairs for `nodes` and all their ancestors. Nodes of −1 are skipped.

    `owners` has the row of each of `nodes`. A pair is packed into one number: row × count of nodes + node.
    """
    sources, above, _ = hierarchy.climb(nodes[nodes >= 0])
    return np.unique(owners[nodes >= 0][sources].astype(np.int64) * len(hierarchy.names) + above)


def require_known(labels: Collection[Label], classes: Classes, where: str) -> None:
    """Raises if there are several labels and none is a class: the column or the model must be wrong."""
    if len(labels) > 1 and (classes.ids(list(labels)) < 0).all():
        raise UsageError(
            f"no label of {where} is a class of this model: they have {min(map(str, labels))!r:.60}, and it "
            f"has {classes.labels[0]!r:.60}. Check their column, or for new classes use eval --open-set"
        )


class Metrics:
    """Accumulates the ranking metrics, each as a numerator and a denominator. See docs/training.md."""

    def __init__(
        self,
        classes: Classes,
        hierarchy: Hierarchy | None,
        propensity: tuple[float, ...] = (),
        ranks: Sequence[int] = RANKS,
    ) -> None:
        """`propensity` overrides the `a` and `b` of `inverse_propensity`."""
        self._classes, self._hierarchy, self._propensity = classes, hierarchy, propensity
        self._ranks = sorted(set(ranks))
        self._ratios: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        self._counts = collections.Counter({"examples": 0, "unseen_labels": 0, "unlabelled": 0})
        # Until some label is a class of the model, the labels are kept for the error of `require_known`.
        self._knows_a_label = False
        self._unknown_labels: set[Label] = set()

    def add(self, dataset: Dataset, rows: np.ndarray, ranked: np.ndarray) -> None:
        """`ranked` has the best class ids for each of these rows of `dataset`, which all have a label."""
        sizes = dataset.labels.lengths(rows)
        # The arrays below have an entry for each true label. `owners` has the position of its row in `rows`.
        owners, entries = dataset.labels.entries(rows)
        name_ids = dataset.labels.values[entries]
        labels = dataset.class_ids[name_ids]
        has_counts = self._classes.counts is not None
        # How many training rows had each label: 0 if it is no class, and 1 if they were not counted.
        counts = np.where(labels >= 0, 1 if self._classes.counts is None else self._classes.counts[labels], 0)
        # A label with no training row counts as unseen, unless its class was placed by its text.
        placed_by_text = (labels >= 0) & (counts == 0) & self._classes.has_text[labels]
        labels[(counts == 0) & ~placed_by_text] = -2  # Matches nothing, not even a ranking's padding of −1.
        if self._classes.texts is not None:
            self._counts.update(labels_without_rows=int(placed_by_text.sum()))
        if dataset.excluded is not None:
            self._counts.update(excluded_pairs=int(dataset.excluded.lengths(rows).sum()))
        self._counts.update(examples=len(rows), unseen_labels=int(np.sum(labels < 0)))
        self._knows_a_label |= bool((dataset.class_ids[name_ids] >= 0).any())
        if not self._knows_a_label:
            self._unknown_labels.update(dataset.names[index] for index in name_ids)
        matches = labels[:, None] == ranked[owners]
        rank = np.where(matches.any(axis=1), matches.argmax(axis=1), np.inf)  # Of each label, from 0.
        weights = inverse_propensity(counts, max(self._classes.rows, 3), *self._propensity)
        # The best possible psp@k takes each row's k heaviest labels: `heaviest[places < k]`.
        heaviest = weights[np.lexsort((-weights, owners))]  # Row by row, and descending within each.
        places = entries - dataset.labels.starts[rows][owners]  # 0, 1, 2, … within each row.

        for k in self._ranks:
            hits = rank < k
            discounts = 1 / np.log2(np.arange(min(k, sizes.max())) + 2)
            ideal_dcg = np.cumsum(discounts)[np.minimum(sizes, k) - 1]
            self._ratios[f"p@{k}"] += hits.sum() / k, len(rows)
            self._ratios[f"r@{k}"] += np.sum(np.bincount(owners, hits) / sizes), len(rows)
            self._ratios[f"ndcg@{k}"] += np.sum(hits / np.log2(rank + 2) / ideal_dcg[owners]), len(rows)
            if has_counts:
                self._ratios[f"psp@{k}"] += np.sum(hits * weights), heaviest[places < k].sum()
        if has_counts:
            # A label is found if it is among the best n classes, for a row with n labels, up to max(RANKS).
            is_found = rank < np.minimum(sizes[owners], max(RANKS))
            for name, (low, high) in _FREQUENCIES.items():
                among = (labels >= 0) & (low <= counts) & (counts < high)
                self._ratios[f"accuracy/{name}"] += np.sum(among & is_found), among.sum()
        if self._hierarchy is not None:
            self._add_levels(self._hierarchy, dataset, rows, ranked[:, 0])
            # For each row whose best class is wrong: the distance from that class to its nearest label.
            wrong = np.bincount(owners, rank == 0) == 0
            of_wrong_row = wrong[owners]
            truths = self._hierarchy.nodes(dataset.names[i] for i in name_ids[of_wrong_row])
            owners = (np.cumsum(wrong) - 1)[owners[of_wrong_row]]  # Now positions among the wrong rows.
            guesses = self._hierarchy.nodes(self._classes.labels[i] for i in ranked[wrong, 0])[owners]
            # Both are in the hierarchy. A row that excludes every class has no guess.
            placed = (truths >= 0) & (guesses >= 0) & (ranked[wrong, 0] >= 0)[owners]
            nearest = np.full(wrong.sum(), np.inf)
            np.minimum.at(nearest, owners[placed], self._hierarchy.distances(truths[placed], guesses[placed]))
            measured = np.isfinite(nearest)
            self._ratios["tree_distance"] += nearest[measured].sum(), measured.sum()
            self._counts.update(mistakes_outside_hierarchy=int(np.sum(~measured)))

    def _add_levels(self, hierarchy: Hierarchy, dataset: Dataset, rows: np.ndarray, best: np.ndarray) -> None:
        """Adds a batch to `level_accuracy/…`. A row counts at each level that its labels reach.

        It is right at a level if its best class and one of its labels are at or below the same node there.
        """
        count, levels = len(hierarchy.names), int(hierarchy.depths.max()) + 1
        truths = _true_nodes(hierarchy, dataset, rows)
        nodes = np.where(best >= 0, hierarchy.nodes(self._classes.labels[i] for i in best.tolist()), -1)
        shared = np.intersect1d(truths, _with_ancestors(hierarchy, np.arange(len(rows)), nodes))

        def rows_at_each_level(pairs: np.ndarray) -> np.ndarray:
            pair_rows, pair_nodes = np.divmod(pairs, count)
            distinct = np.unique(pair_rows * levels + hierarchy.depths[pair_nodes])  # (row, level) pairs.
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
            require_known(self._unknown_labels, self._classes, "the rows to evaluate on")
        names = sorted(self._ratios, key=lambda name: _ORDER.index(name[:2]))
        sums = ((name, self._ratios[name]) for name in names)
        return {name: float(total / count) for name, (total, count) in sums if count} | dict(self._counts)
