"""The search for a head's logit scale and rate, which is the same for every head."""

from __future__ import annotations

import math
from collections.abc import Callable

Point = tuple[float, float]
"""How many times the default logit scale and rate are doubled."""

_MOVES = [(1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, 1), (1, 1), (-1, -1)]


def climb(score: Callable[[Point], float], trials: int) -> Point:
    """The best of `trials` points, each a neighbour of the best before it. A move that gains is repeated.

    The last is half a doubling of the scale away, on the better side, as the cosine head's peak is narrow.
    """
    best: Point = (0, 0)
    scores, moves = {best: score(best)}, list(_MOVES)
    while len(scores) < trials - 1:
        near = {move: (best[0] + move[0], best[1] + move[1]) for move in moves}
        move = next((move for move in moves if near[move] not in scores), None)
        if move is None:
            break
        scores[near[move]] = score(near[move])
        moves.remove(move)
        if scores[near[move]] > scores[best]:
            best, moves = near[move], [move, *moves]
        else:
            moves.append(move)

    def best_beyond(side: int) -> float:  # An untried side is the more promising.
        return max(
            (value for point, value in scores.items() if side * (point[0] - best[0]) > 0), default=math.inf
        )

    last = best[0] + max((-1, 1), key=best_beyond) / 2, best[1]
    return last if score(last) > scores[best] else best
