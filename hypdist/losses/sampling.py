"""Choosing the classes of a sampled softmax."""

from __future__ import annotations

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError, require_positive
from hypdist.kernels.tile import NO_LOGIT
from hypdist.losses.frequencies import Frequencies
from hypdist.sharding.layout import Layout, mesh_of
from hypdist.sharding.rows import NO_ROW, distinct, positions


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, eq=False)
class Sample:
    """The classes that a sampled softmax scores in place of all, each with a weight. It is a pytree.

    `sample_classes` gives one. Make your own for another sampler, or for in-batch negatives. `cross_entropy`
    adds each class's log-weight to its logit, so a class with the weight w stands for w classes like it.

    Args:
        ids: Class ids, of any shape and in any order. A negative id is padding. Repeats' weights add up.
        log_weights: The logarithm of each id's weight, or one for all. For n independent draws with the
            probabilities q, the log-Q correction is −ln(n · q[ids]). They get no gradient.
        labels: The batch's labels, of any shape, if `ids` may lack them. Each is added with the weight 1, in
            place of any draws of it.

    Attributes:
        ids: The ids, sorted and without repeats, padded to a static size with 2³¹ − 1. They are replicated.
        log_weights: The logarithm of each one's total weight.

    Raises:
        ValueError: If the ids are not integers, there are none, or the weights do not match them.

    Example:
        >>> import hypdist
        >>> import numpy as np
        >>> sample = hypdist.Sample([9, 2, 9, 5], np.log(10), labels=[5])
        >>> sample.ids[:3].tolist(), np.exp(sample.log_weights[:3]).round().tolist()
        ([2, 5, 9], [10.0, 1.0, 20.0])
    """

    ids: Array
    log_weights: Array

    def __init__(
        self, ids: ArrayLike, log_weights: ArrayLike = 0.0, *, labels: ArrayLike | None = None
    ) -> None:
        ids = _class_ids("ids", ids)
        labels = _class_ids("labels", np.zeros(0, np.int32) if labels is None else labels)
        if not ids.size + labels.size:
            raise UsageError("a sample needs at least one class id")
        if np.shape(log_weights) not in ((), ids.shape):
            raise UsageError(
                f"log_weights must be one number, or shaped like the ids, {ids.shape}, "
                f"not {np.shape(log_weights)}"
            )
        _require_finite(ids, log_weights)
        layout = Layout(mesh_of(ids), (), ())
        self.ids, self.log_weights = _merged(ids, jnp.asarray(log_weights, float), labels, layout)

    def tree_flatten(self) -> tuple[tuple[Array, Array], None]:
        return (self.ids, self.log_weights), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: tuple[Array, Array]) -> Self:
        sample = object.__new__(cls)
        sample.ids, sample.log_weights = arrays
        return sample

    def shortened(self, num_classes: int) -> Self:
        """Without the padding that lies beyond room for every class."""
        return jax.tree.map(lambda array: array[:num_classes], self)

    def require_classes_below(self, num_classes: int) -> None:
        """Raises if an id is out of range. A traced one cannot be checked, and makes the losses NaN."""
        if not isinstance(self.ids, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                highest = int(self.ids.max(where=self.ids != NO_ROW, initial=0))
            if highest >= num_classes:
                raise UsageError(f"the sample has the id {highest}, and the head only {num_classes} classes")


def _class_ids(name: str, ids: ArrayLike) -> Array:
    ids = jnp.asarray(ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(f"a sample's {name} must be integer class ids, not {ids.dtype}")
    return ids.astype(jnp.int32)


def _require_finite(ids: ArrayLike, log_weights: ArrayLike) -> None:
    """Raises for an infinite or NaN weight, unless it is padding's or this process cannot read it."""
    for array in (ids, log_weights):
        if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
            return
    classes, values = np.broadcast_arrays(np.asarray(ids), np.asarray(log_weights))
    if (bad := (classes >= 0) & ~(values < np.inf)).any():
        raise UsageError(
            f"class {classes[bad][0]} has the log-weight {values[bad][0]}; a class that was drawn must have "
            "a probability above 0"
        )


@functools.partial(jax.jit, static_argnames="layout")
def _merged(ids: Array, log_weights: Array, labels: Array, layout: Layout) -> tuple[Array, Array]:
    """The attributes of a `Sample`, from its arguments."""

    def merged(ids: Array, log_weights: Array, labels: Array) -> tuple[Array, Array]:
        log_weights = jnp.maximum(jnp.broadcast_to(log_weights, ids.shape), NO_LOGIT).reshape(-1)
        ids, labels = ids.reshape(-1), labels.reshape(-1)
        unique = distinct(jnp.concatenate([ids, labels]), ids.size + labels.size)

        def places(ids: Array) -> Array:
            """Padding gets a place past the end, where nothing is written."""
            return jnp.where(ids < 0, len(unique), positions(unique, ids))

        # The logsumexp of each class's draws.
        at = places(ids)
        peaks = jnp.full(len(unique), NO_LOGIT, log_weights.dtype).at[at].max(log_weights, mode="drop")
        totals = jnp.zeros_like(peaks).at[at].add(jnp.exp(log_weights - peaks[at]), mode="drop")
        summed = (peaks + jnp.log(totals)).at[places(labels)].set(0, mode="drop")
        return unique, jnp.where(unique == NO_ROW, NO_LOGIT, summed)

    return layout.run(merged, ids, jax.lax.stop_gradient(log_weights), labels, out_spec=())


def sample_classes(
    key: Array,
    labels: ArrayLike,
    num_classes: int,
    negatives: int,
    *,
    frequencies: ArrayLike | Frequencies | None = None,
) -> Sample:
    """Draws the classes of a sampled softmax: every label of the batch, and some random negatives.

    A label has the weight 1, and a draw 1 / (the expected number of draws of its class). That is the log-Q
    correction, which makes Σ exp(log_weight + logit) an unbiased estimate of the sum over all classes. A draw
    that hits a label is dropped. The draws depend on the key and not on the mesh.

    Args:
        key: A JAX random key. Use a new one at each step.
        labels: The batch's class ids, of any shape; −1 is padding.
        num_classes: The head's number of classes.
        negatives: How many classes to draw. With `num_classes` or more, the sample is every class.
        frequencies: How common each class is, (num_classes,), to draw in proportion to that. A class that
            would be drawn once or more on average is always taken, once. An array must not be traced, and is
            prepared anew at each call or trace; a `Frequencies` is prepared already. By default, the ids are
            cut into `negatives` equal ranges, and one class is drawn from each.

    Returns:
        A `Sample`, to pass to `cross_entropy` as `sample=`. Its `ids`, which `touched_rows` takes, are sorted
        and padded with 2³¹ − 1. They and its `log_weights` have the length min(labels.size + negatives,
        num_classes).

    Raises:
        ValueError: If `num_classes` or `negatives` is not positive, or the frequencies do not fit them.

    Example:
        >>> import hypdist
        >>> import jax
        >>> import jax.numpy as jnp
        >>> sample = hypdist.sample_classes(jax.random.key(0), jnp.array([7, 512]), 1000, negatives=10)
        >>> sample.ids.shape, {7, 512} <= set(sample.ids.tolist())
        ((12,), True)
    """
    require_positive(num_classes=num_classes, negatives=negatives)
    negatives = min(negatives, num_classes)
    if frequencies is not None:
        frequencies = _prepared(frequencies, num_classes, negatives)
    labels = jnp.asarray(labels)
    layout = Layout(mesh_of(labels), (), ())
    return _sample(key, labels, frequencies, num_classes, negatives, layout)


def _prepared(frequencies: ArrayLike | Frequencies, num_classes: int, negatives: int) -> Frequencies:
    if not isinstance(frequencies, Frequencies):
        frequencies = Frequencies(frequencies, negatives)
    if frequencies.num_classes != num_classes:
        raise UsageError(f"there are {frequencies.num_classes} frequencies for {num_classes} classes")
    if frequencies.negatives != negatives:
        raise UsageError(
            f"these Frequencies were prepared for {frequencies.negatives} negatives, not {negatives}"
        )
    return frequencies


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _sample(
    key: Array,
    labels: Array,
    frequencies: Frequencies | None,
    num_classes: int,
    negatives: int,
    layout: Layout,
) -> Sample:
    def sample(key: Array, labels: Array, frequencies: Frequencies | None) -> Sample:
        if frequencies is None:
            drawn, weights = _uniform_draws(key, num_classes, negatives)
        else:
            drawn, weights = frequencies.draw(jax.random.bits(key, (negatives,), jnp.uint32))
        labels = jnp.where(labels < num_classes, labels, -1)  # A label out of range becomes padding.
        return Sample(drawn, jnp.log(weights.astype(float)), labels=labels).shortened(num_classes)

    return layout.run(sample, key, labels, frequencies, out_spec=())


def _uniform_draws(key: Array, num_classes: int, num_ranges: int) -> tuple[Array, Array]:
    """Cuts the class ids into nearly equal ranges. Gives a class from each, and the ranges' sizes."""
    index = jnp.arange(num_ranges, dtype=jnp.int32)
    base_size, remainder = divmod(num_classes, num_ranges)
    sizes = base_size + (index < remainder)  # The first `remainder` ranges have one class more.
    starts = index * base_size + jnp.minimum(index, remainder)
    return starts + jax.random.randint(key, (num_ranges,), 0, sizes, jnp.int32), sizes
