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
    """Some classes, which stand for all. Both arrays are whole on every device."""

    ids: Array
    """In order and without repeats; then 2³¹ − 1, to fill a static size."""
    log_weights: Array
    """The logarithm of how many classes each stands for."""


def sample_classes(key: Array, labels: ArrayLike, num_classes: int, negatives: int) -> Sample:
    """Every class among `labels`, and one random class from each of `negatives` equal ranges of ids.

    A label stands for itself and a drawn class for its range, so Σ exp(log_weight + logit) is an unbiased
    estimate of the sum over all classes. A draw that hits a label is dropped. With as many negatives as
    classes, the sample is all of them. The draw depends on the key alone, and not on the mesh.
    """
    require_positive(num_classes=num_classes, negatives=negatives)
    labels = jnp.asarray(labels)
    layout = Layout(mesh_of(labels), (), ())
    return _sample(key, labels, num_classes, min(negatives, num_classes), layout)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _sample(key: Array, labels: Array, num_classes: int, strata: int, layout: Layout) -> Sample:
    def sample(key: Array, labels: Array) -> Sample:
        labels = jnp.append(jnp.where(labels < num_classes, labels, -1), -1)
        positives = distinct(labels, max(1, min(len(labels) - 1, num_classes)))
        index, (least, longer) = jnp.arange(strata, dtype=jnp.int32), divmod(num_classes, strata)
        sizes = least + (index < longer)
        drawn = index * least + jnp.minimum(index, longer)
        drawn += jax.random.randint(key, (strata,), 0, sizes, jnp.int32)
        ids, weights = jax.lax.sort_key_val(
            jnp.concatenate([positives, jnp.where(positions(positives, drawn) < 0, drawn, NO_ROW)]),
            jnp.concatenate([jnp.ones_like(positives), sizes]),
        )
        log_weights = jnp.where(ids == NO_ROW, NO_LOGIT, jnp.log(weights.astype(float)))
        return Sample(ids[:num_classes], log_weights[:num_classes])

    return layout.run(sample, key, labels, out_spec=())
