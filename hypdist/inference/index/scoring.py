"""Ranking a shortlist by its exact logits, with an estimate of the softmax's sum over the other classes."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from hypdist.inference.index.host import DeviceTable, HostLink, HostPlanes, HostPoints

CAP_RANK = 16
"""In the estimated sum, each sampled logit is capped at the row's logit at this rank of its shortlist."""


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores each row's shortlist, and a fixed sample of all the indexed classes.

    The sum of exp(logit) is exact over the shortlist. For the rest, each sampled class that is not in the
    shortlist counts `indexed` / len(`sample`) times.
    """

    table: HostPlanes | DeviceTable
    link: HostLink
    indexed: int
    """How many classes the index holds."""
    sample: np.ndarray
    """The ids of classes that were drawn uniformly, without repeats."""
    added: HostPlanes | None = None
    """The classes after the indexed ones. They are on every shortlist."""

    def rank(
        self,
        points: HostPoints,
        ids: np.ndarray,
        k: int,
        sharpness: float,
        excluded: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's k best classes, best first, as in `hypdist.inference.answers.Ranked`.

        Args:
            points: The rows' points.
            ids: Their shortlists (rows, size), padded with −1.
            k: How many classes to give for a row.
            sharpness: The inverse temperature, which multiplies the logits.
            excluded: The classes (rows, width) to leave out of the ranking and the sum, padded with −1.

        Returns:
            log_p (rows, k), the classes' log-softmax; their ids (rows, k), padded with −1; and logsumexp
            (rows, 1), the estimated log of the softmax's sum over all the classes.
        """
        rows = np.arange(len(ids))[:, None]
        logits = self.table.take(np.maximum(ids, 0)).logits(points, self.link)
        logits[ids < 0] = -np.inf
        sampled = self._sampled.logits(points, self.link)
        sampled[rows, self._columns[ids]] = -np.inf
        if self.added is not None:
            logits = np.hstack([logits, self.added.logits(points, self.link)])
            ids = np.hstack([ids, np.tile(self.indexed + np.arange(len(self.added.scale)), (len(ids), 1))])
        if excluded is not None:
            sampled[rows, self._columns[np.minimum(excluded, self.indexed)]] = -np.inf
            logits[np.array([*map(np.isin, ids, excluded)])] = -np.inf

        order = np.lexsort((ids, -logits))  # Ties go to the lower id.
        logits, best = sharpness * logits[rows, order], ids[rows, order[:, :k]]
        # The floors on the peak and the mass are for a row that excludes every class.
        peak = np.maximum(logits[:, :1], -1e30)
        terms = np.exp(logits - peak)
        # A good class that the search missed, and that happens to be in the sample, would swamp the sum.
        cap = logits[:, :CAP_RANK][:, -1:]
        rest = np.exp(np.minimum(sharpness * sampled[:, :-1], cap) - peak).sum(axis=1, keepdims=True)
        mass = terms.sum(axis=1, keepdims=True) + self.indexed / len(self.sample) * rest
        log_mass = np.log(np.maximum(mass, 1))
        best[logits[:, :k] == -np.inf] = -1
        return logits[:, :k] - peak - log_mass, best, peak + log_mass

    @functools.cached_property
    def _sampled(self) -> HostPlanes:
        """The sampled classes, and then a spare one that is never summed.

        `rank` masks shortlisted and excluded classes by writing −∞ to their `_columns`. Those that are not in
        the sample all map to the spare column, so the write needs no filter.
        """
        return self.table.take(np.append(self.sample, 0))

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """Each class's column among the sampled logits. The last entry is for −1 and for added classes."""
        columns = np.full(self.indexed + 1, len(self.sample), np.int32)
        columns[self.sample] = np.arange(len(self.sample))
        return columns
