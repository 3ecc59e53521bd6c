"""Choosing the classes of a sampled softmax."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import require_positive
from hypdist.kernels.tile import NO_LOGIT
from hypdist.sharding.layout import Layout, mesh_of
from hypdist.sharding.rows import NO_ROW, distinct, positions


class Sample(NamedTuple):
    """The classes that a sampled softmax scores in place of all. Both arrays are replicated."""

    ids: Array
    """The class ids, sorted and without repeats, padded to a static size with 2³¹ − 1."""
    log_weights: Array
    """The logarithm of how many classes each stands for."""


def sample_classes(key: Array, labels: ArrayLike, num_classes: int, negatives: int) -> Sample:
    """Draws the classes of a sampled softmax: every label of the batch, and some random negatives.

    The class ids are cut into `negatives` equal ranges, and one class is drawn from each. A label stands for
    itself and a drawn class for its range, so Σ exp(log_weight + logit) is an unbiased estimate of the sum
    over all classes. A draw that hits a label is dropped. The draws depend on the key and not on the mesh.

    Args:
        key: A JAX random key. Use a new one at each step.
        labels: The batch's class ids, of any shape; −1 is padding.
        num_classes: The head's number of classes.
        negatives: How many classes to draw. With `num_classes` or more, the sample is every class.

    Returns:
        A `Sample`, to pass to `cross_entropy` as `sample=`. Its `ids`, which `touched_rows` takes, are sorted
        and padded with 2³¹ − 1. They and its `log_weights` have the length min(labels.size + negatives,
        num_classes).

    Raises:
        ValueError: If `num_classes` or `negatives` is not positive.

    Example:
        >>> import hypdist
        >>> import jax
        >>> import jax.numpy as jnp
        >>> sample = hypdist.sample_classes(jax.random.key(0), jnp.array([7, 512]), 1000, negatives=10)
        >>> sample.ids.shape, {7, 512} <= set(sample.ids.tolist())
        ((12,), True)
    """
    require_positive(num_classes=num_classes, negatives=negatives)
    labels = jnp.asarray(labels)
    layout = Layout(mesh_of(labels), (), ())
    return _sample(key, labels, num_classes, min(negatives, num_classes), layout)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _sample(key: Array, labels: Array, num_classes: int, num_ranges: int, layout: Layout) -> Sample:
    def sample(key: Array, labels: Array) -> Sample:
        max_positives = max(1, min(labels.size, num_classes))
        labels = jnp.where(labels < num_classes, labels, -1)  # A label out of range becomes padding.
        labels = jnp.append(labels, -1)  # One more entry of padding keeps the array from being empty.
        positives = distinct(labels, max_positives)
        index = jnp.arange(num_ranges, dtype=jnp.int32)
        base_size, remainder = divmod(num_classes, num_ranges)
        sizes = base_size + (index < remainder)  # The first `remainder` ranges have one class more.
        starts = index * base_size + jnp.minimum(index, remainder)
        drawn = starts + jax.random.randint(key, (num_ranges,), 0, sizes, jnp.int32)
        is_not_label = positions(positives, drawn) < 0
        negatives = jnp.where(is_not_label, drawn, NO_ROW)
        ids, weights = jax.lax.sort_key_val(
            jnp.concatenate([positives, negatives]),
            jnp.concatenate([jnp.ones_like(positives), sizes]),
        )
        log_weights = jnp.where(ids == NO_ROW, NO_LOGIT, jnp.log(weights.astype(float)))
        # The padding sorts last, and there are at most `num_classes` real ids, so only padding is cut.
        return Sample(ids[:num_classes], log_weights[:num_classes])

    return layout.run(sample, key, labels, out_spec=())
