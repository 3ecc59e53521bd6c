"""Points for a hierarchy's nodes, laid out from the top down, for training to start from.

Seen from far out, a point at radius r is nearer than the origin only within a cap of directions about its
own, of chord 2 exp(−r/2). With the root at the origin, a node's ancestors are thus its nearest points if each
cap holds its node's descendants and nothing else. Gradient steps are slow to nest caps so: one of length ε
turns a point by ε / sinh r, a vanishing part of its cap, and leaves its descendants behind.
"""

from __future__ import annotations

import numpy as np

from hypdist.data.ragged import Ragged

SHRINK = 0.3
"""How far an only child's children lie from it, over how far it lies from its parent."""
MARGIN = 1.5
"""A cap's chord, over how far its node's children lie. It must reach their descendants too."""
MAX_RADIUS = 26.0
"""Just inside the last point of the ball that float64 holds."""


def nested(parents: Ragged, depths: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Points of the unit ball. `depths` is any count that is larger for a node than for its parents."""
    count = top = len(parents)  # One more node stands above all roots.
    owners, entries = parents.entries(np.arange(count))
    deepest_last = np.argsort(depths[parents.values[entries]], kind="stable")
    parent = np.full(count, top)
    parent[owners[deepest_last]] = parents.values[entries[deepest_last]]
    levels = [np.flatnonzero(depths == depth) for depth in np.unique(depths)]

    sizes, heights = np.ones(count + 1), np.ones(count + 1)
    for level in reversed(levels):
        np.add.at(sizes, parent[level], sizes[level])
        np.maximum.at(heights, parent[level], heights[level] + 1)
    # Siblings divide a ball of directions among them by their sizes, each in a shell of its own.
    share = sizes[:count] / (sizes[parent] - 1)
    order = np.lexsort((share, parent))
    filled = np.empty(count)
    filled[order] = np.cumsum(share[order]) - (np.unique(parent[order], return_inverse=True)[1])
    root = 1 / max(1, dim - 1)

    least = 2 * np.exp(-MAX_RADIUS / 2) / MARGIN
    directions, reach = np.zeros((count + 1, dim)), np.full(count + 1, 2 / MARGIN / SHRINK)
    for level in levels:
        above, step = directions[parent[level]], rng.normal(size=(len(level), dim))
        if dim > 1:
            step -= above * np.sum(above * step, axis=1, keepdims=True)
        step *= (reach[parent[level]] * filled[level] ** root / np.linalg.norm(step, axis=1))[:, None]
        directions[level] = (above + step) / np.linalg.norm(above + step, axis=1, keepdims=True)
        room = reach[parent[level]] * share[level] ** root
        # A long line of descent shrinks more slowly, so as to end within the ball.
        reach[level] = np.maximum(least, room * np.maximum(SHRINK, (least / room) ** (1 / heights[level])))
    radii = np.maximum(1e-3, -2 * np.log(MARGIN * reach[:count] / 2))
    return directions[:count] * np.tanh(radii / 2)[:, None]
