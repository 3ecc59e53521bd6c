"""How well points reproduce a hierarchy, as Nickel and Kiela (2017) measure it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hypdist.data.ragged import Ragged


class Reconstruction(NamedTuple):
    mean_rank: float
    map: float


def measure(time: np.ndarray, space: np.ndarray, ancestors: Ragged, nodes: np.ndarray) -> Reconstruction:
    """Ranks all other nodes by their distance from each of `nodes`, for points on the unit hyperboloid.

    An ancestor's rank is 1 plus the number of non-ancestors that are no farther, descendants among them.
    The mean rank is over all (node, ancestor) pairs, and the mean average precision over the nodes.
    """
    points, mirrored = np.hstack([time, space]), np.hstack([time, -space]).T.copy()
    ranks, precisions = [], []
    for part in np.array_split(nodes, min(len(nodes), 1 + len(nodes) * len(points) // 2**23)):
        for node, cosh in zip(part, points[part] @ mirrored, strict=True):
            above = ancestors.part(node, node + 1).values
            wanted = np.sort(cosh[above])
            cosh[above] = cosh[node] = np.inf
            intruders = np.searchsorted(np.sort(cosh[cosh <= wanted[-1]]), wanted, side="right")
            found = np.arange(1, len(above) + 1)
            ranks.append(1 + intruders)
            precisions.append(np.mean(found / (found + intruders)))
    return Reconstruction(float(np.concatenate(ranks).mean()), float(np.mean(precisions)))
