"""Drawing classes in proportion to their frequencies, by stratified sampling from a table that is made once.

Think of a lottery. Each class holds a run of consecutive tickets, in proportion to its frequency. The tickets
are cut into equal ranges, and one is drawn from each. All of that is done in integers, so the expected number
of draws of a class is known exactly: its tickets over a range's size.
"""

from __future__ import annotations

from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError, require_positive


@jax.tree_util.register_pytree_node_class
class Frequencies:
    """The classes' frequencies, prepared once for `sample_classes`. It is a pytree, of 4 bytes a class.

    Put it on the devices and pass it to your jitted step as an argument. Given a plain array instead,
    `sample_classes` prepares it at each trace and makes it a constant of the program, which is slow to
    compile for many millions of classes.

    Args:
        counts: How common each class is, (classes,), on any scale. A 0 counts as the least of the others, so
            that every class can be drawn.
        negatives: How many classes each sample draws.

    Raises:
        ValueError: If a count is negative or not finite, all are 0, or they are traced.

    Example:
        >>> import hypdist
        >>> import jax
        >>> frequencies = jax.device_put(hypdist.Frequencies([1000, 1, 1, 1, 1], negatives=2))
        >>> sample = hypdist.sample_classes(jax.random.key(0), [-1], 5, 2, frequencies=frequencies)
        >>> int(sample.ids[0]), jax.numpy.exp(sample.log_weights[:2]).round().tolist()
        (0, [1.0, 4.0])
    """

    certain: Any
    """The ids of the classes that are common enough to be in every sample. They hold no tickets."""
    first_tickets: Any
    """Each class's first ticket, and then the number of all tickets: (classes + 1,), uint32."""
    negatives: int

    def __init__(self, counts: ArrayLike, negatives: int) -> None:
        require_positive(negatives=negatives)
        shares = _checked(counts)
        self.negatives = min(negatives, len(shares))
        self.certain = _certain(shares, self.negatives)
        shares[self.certain] = 0
        self.first_tickets = _first_tickets(shares, self._num_ranges * self._range_size)

    @property
    def num_classes(self) -> int:
        return len(self.first_tickets) - 1

    @property
    def _num_ranges(self) -> int:
        return self.negatives - len(self.certain)

    @property
    def _range_size(self) -> int:
        """The most tickets that uint32 allows. It is a power of two, so that random bits pick one evenly."""
        return 2 ** (32 - max(self._num_ranges, 1).bit_length())

    def draw(self, bits: Array | np.ndarray) -> tuple[Any, Any]:
        """Turns `negatives` random uint32s into as many class ids, and how many classes each stands for.

        A class whose tickets lie in two ranges may be drawn twice. With NumPy's arrays, it runs on the host.
        """
        xp, size = bits.__array_namespace__(), np.uint32(self._range_size)
        tickets = xp.arange(self._num_ranges, dtype=np.uint32) * size + bits[: self._num_ranges] % size
        drawn = xp.searchsorted(self.first_tickets, tickets, side="right") - 1
        held = self.first_tickets[drawn + 1] - self.first_tickets[drawn]
        return xp.concat([self.certain, drawn]), xp.concat([xp.ones(len(self.certain)), size / held])

    def tree_flatten(self) -> tuple[tuple[Any, Any], int]:
        return (self.certain, self.first_tickets), self.negatives

    @classmethod
    def tree_unflatten(cls, negatives: int, arrays: tuple[Any, Any]) -> Self:
        frequencies = object.__new__(cls)
        frequencies.certain, frequencies.first_tickets = arrays
        frequencies.negatives = negatives
        return frequencies


def _checked(counts: ArrayLike) -> np.ndarray:
    """The counts as a new float64 vector, above 0 and at most 1."""
    if isinstance(counts, jax.core.Tracer):
        raise UsageError(
            "these frequencies are traced, so every step would have to go through all classes; make a "
            "hypdist.Frequencies of them outside jit, and pass that in"
        )
    shares = np.array(counts, np.float64)
    if shares.ndim != 1 or not shares.size:
        raise UsageError(f"frequencies must have one number for each class, not the shape {shares.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(shares) | (shares < 0))):
        raise UsageError(f"frequencies must be finite and 0 or more, and class {bad[0]} has {shares[bad[0]]}")
    if not shares.any():
        raise UsageError("frequencies are all 0; leave them out to draw classes uniformly")
    shares /= shares.max()
    return np.maximum(shares, shares.min(where=shares > 0, initial=1), out=shares)


def _certain(shares: np.ndarray, negatives: int) -> np.ndarray:
    """The ids of the classes whose share of the draws is one or more.

    Each takes just one draw. That leaves more for the rest, which may make the next class certain too.
    """
    least = np.partition(shares, -negatives)[-negatives]
    # Ties go by id, so that the result does not depend on how NumPy partitions.
    commonest = np.concatenate([np.flatnonzero(shares > least), np.flatnonzero(shares == least)])[:negatives]
    commonest = commonest[np.argsort(-shares[commonest], kind="stable")]
    if negatives < len(shares):
        others = np.delete(shares, commonest).sum()
        shares_left = np.cumsum(shares[commonest][::-1])[::-1] + others
        draws_left = np.arange(negatives, 0, -1)
        is_certain = draws_left * shares[commonest] >= shares_left
        is_certain[-1] = False  # The last draw is for the others, even if their share is lost in rounding.
        commonest = commonest[: np.argmin(is_certain)]
    return commonest.astype(np.int32)


def _first_tickets(shares: np.ndarray, tickets: int) -> np.ndarray:
    """Deals out the tickets: one to each class that has a share, and the rest in proportion to the shares."""
    first = np.zeros(len(shares) + 1, np.uint32)
    if tickets:
        np.cumsum(shares > 0, out=first[1:])
        ends = np.cumsum(shares)
        first[1:] += (ends / ends[-1] * (tickets - int(first[-1]))).astype(np.uint32)
    return first
