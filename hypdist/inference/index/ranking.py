"""Ranking the rows of data sets with an index."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jax.sharding import Mesh

from hypdist.data.batches import Dataset
from hypdist.data.features import power_of_two
from hypdist.inference.index.encoding import Batches, PointFinder
from hypdist.inference.index.host import DeviceTable, HostPoints
from hypdist.inference.index.scoring import CAP_RANK, Scorer
from hypdist.inference.index.search import Effort, Search
from hypdist.inference.shortcut import best_ids
from hypdist.model.module import Model
from hypdist.terminal import warn

MOST_RANKED = 1024
"""The most classes that an index ranks for a row, counting those that the row excludes."""
_BATCH_NUMBERS = 2**21
"""About how many numbers the shortlists' vectors and the logits of a batch hold."""


@dataclasses.dataclass(frozen=True, repr=False)
class Index:
    """A search and a scorer, for one model's weights."""

    search: Search
    effort: Effort
    scorer: Scorer
    best_at_origin: np.ndarray
    """The best indexed classes for a row with no direction, which the search is not made for."""
    finder: PointFinder

    @classmethod
    def of(cls, search: Search, effort: Effort, sample: np.ndarray, model: Model, mesh: Mesh) -> Index:
        """Copies the head's classes to the host."""
        finder, count = PointFinder(model, mesh), model.head.num_classes
        table = DeviceTable(model, mesh).take(np.arange(count))
        best = best_ids(table.logits(finder.origin, search.link)[0], effort.widened(MOST_RANKED, 0).shortlist)
        return cls(search, effort, Scorer(table, search.link, count, sample), best, finder)

    def with_classes(self, model: Model) -> Index:
        """For a model that has further classes after the indexed ones."""
        mesh = self.finder.mesh
        added = DeviceTable(model, mesh).take(np.arange(self.scorer.indexed, model.head.num_classes))
        scorer = dataclasses.replace(self.scorer, added=added)
        return dataclasses.replace(self, scorer=scorer, finder=PointFinder(model, mesh))

    def is_current(self) -> bool:
        """Whether the model still has the weights that were indexed."""
        if not (current := self.finder.snapshot.is_current):
            warn("the model's weights have changed, so its index is not used; export it again with an index")
        return current

    def covers(self, dataset: Dataset, k: int) -> bool:
        """Whether it can rank k classes for these rows. If not, `Ranker` scores every class."""
        return k + _most_excluded(dataset) <= MOST_RANKED and self.is_current()

    def rank(
        self, dataset: Dataset, k: int, sharpness: float, batches: Batches
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """Each batch's rows, and their (log_p, ids, logsumexp) as `Scorer.rank` gives them."""
        longest = self.effort.widened(k, _rounded_up(_most_excluded(dataset))).shortlist
        added = 0 if self.scorer.added is None else len(self.scorer.added.scale)
        size = math.ceil(
            _BATCH_NUMBERS / (longest * self.search.kind.width + len(self.scorer.sample) + added)
        )
        for rows, points in self.finder.points(dataset, size, batches):
            excluded = dataset.left_out(rows, len(rows))
            with np.errstate(all="ignore"):  # Scores that are not finite are reported with the answers.
                ids = self._shortlists(points, k, excluded)
                found = self.scorer.rank(points, ids, k, float(sharpness), excluded)
            yield rows, found

    def _shortlists(self, points: HostPoints, k: int, excluded: np.ndarray | None) -> np.ndarray:
        """Class ids (rows, size), padded with −1. A row's own exclusions set how hard it is searched."""
        if excluded is None:
            return self._searched(points, k, 0)
        counts = np.array([_rounded_up(count) for count in (excluded >= 0).sum(axis=1).tolist()])
        found = {
            count: self._searched(points.take(counts == count), k, count) for count in {*counts.tolist()}
        }
        ids = np.full((len(counts), max(part.shape[1] for part in found.values())), -1)
        for count, part in found.items():
            ids[counts == count, : part.shape[1]] = part
        return ids

    def _searched(self, points: HostPoints, k: int, excluded: int) -> np.ndarray:
        """Shortlists of which k classes are sure to remain after so many are excluded."""
        size, probes = self.effort.widened(k, excluded)
        size = min(size, self.scorer.indexed)
        ids = self.search.shortlist(points, size, probes)
        needed = min(max(k, CAP_RANK) + excluded, size)
        if (is_short := ids[:, needed - 1] < 0).any():  # Their best lists hold too few classes.
            ids[is_short] = self.search.shortlist(points.take(is_short), size, self.search.kind.lists)
        if (at_origin := points.at_origin).any():
            ids[at_origin] = -1
            ids[at_origin, : len(self.best_at_origin)] = self.best_at_origin[:size]
        return ids


def _rounded_up(count: int) -> int:
    """So that the rows of a batch fall into few groups, each of which is searched at once."""
    return count and power_of_two(count)


def _most_excluded(dataset: Dataset) -> int:
    return 0 if dataset.excluded is None else int(dataset.excluded.lengths().max(initial=0))
