"""The best classes of a sharded head."""

from __future__ import annotations

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.ranking import best_of, shard_top_k
from hypdist.kernels.selection import Implementation
from hypdist.kernels.tile import Ranking
from hypdist.losses.labels import IGNORED, checked_exclusions
from hypdist.losses.plan import BatchAxes, Constants, LossPlan, Options, as_constants
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of


def top_k(
    head: HeadLike,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    batch_axes: BatchAxes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """Finds each row's k highest logits without forming all of them.

    The result equals `lax.top_k(head(x, c), k)` on any mesh, and ties go to the lower class id. Each device
    streams its own classes, and sends on only its k best. NVIDIA GPUs have a fused kernel for k up to 64.

    Args:
        head: A head; or a (classes, dim) matrix, an `Embedding`, an `nnx.Embed` or an `nnx.Linear`.
        x: The head's input, (..., head.in_dim); see `lift`.
        k: How many classes to return, from 1 to the number of classes.
        c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.
        exclude: Classes that each row leaves out: ids (..., width) padded with −1, or any other form that
            `cross_entropy` takes for labels. A row with fewer than k classes left is padded with the logit −∞
            and the id −1.
        batch_axes: The mesh axes that split the batch, as in `cross_entropy`.
        precision: "highest", "bfloat16x3" or "bfloat16", as in `cross_entropy`.
        implementation: "auto", "xla" or "pallas", as in `cross_entropy`.
        tile: The (rows, classes) that a device scores at a time. By default it is chosen for the device.

    Returns:
        The logits in descending order, with no gradient, and their int32 class ids: (..., k) each.

    Raises:
        ValueError: If x has the wrong width, or k or an excluded id is out of range.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> classes = jnp.eye(4)  # With this matrix as the head, the logits are x itself.
        >>> logits, ids = hypdist.top_k(classes, jnp.array([[1.0, 5.0, 2.0, 7.0]]), k=2)
        >>> logits.tolist(), ids.tolist()
        ([[7.0, 5.0]], [[3, 1]])
    """
    options = Options(batch_axes=batch_axes, precision=precision, implementation=implementation, tile=tile)
    scores, ids = _checked_top_k(as_head(head), x, k, c, exclude, 1.0, False, options)
    return scores, ids


def normalized_top_k(
    head: Head,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None,
    exclude: ArrayLike | None,
    logit_scale: ArrayLike = 1.0,
    **options: Unpack[Options],
) -> tuple[Array, Array, Array]:
    """In one pass: the top k of the scaled logits' log-softmax, their ids, and the log-sum-exp (..., 1)."""
    log_p, ids, logsumexp = _checked_top_k(head, x, k, c, exclude, logit_scale, True, options)
    return log_p, ids, logsumexp


def _checked_top_k(
    head: Head,
    x: ArrayLike,
    k: int,
    c: ArrayLike | None,
    exclude: ArrayLike | None,
    logit_scale: ArrayLike,
    normalize: bool,
    options: Options,
) -> tuple[Array, ...]:
    x, c = head.checked_input(x, c)
    if not 1 <= k <= head.num_classes:
        raise UsageError(f"k must be from 1 to the class count {head.num_classes}, not {k}")
    excluded = checked_exclusions(exclude, x.shape[:-1], head.num_classes)
    plan = LossPlan.make(head, x, k=k, **options)
    return _top_k(head, x, excluded, as_constants(c, logit_scale), plan, k, normalize)


@functools.partial(jax.jit, static_argnames=("plan", "k", "normalize"))
def _top_k(
    head: Head,
    x: Array,
    excluded: Array | None,
    constants: Constants,
    plan: LossPlan,
    k: int,
    normalize: bool,
) -> tuple[Array, ...]:
    layout = plan.layout
    shape = (*x.shape[:-1], k)

    def device_best(
        batch: tuple[Points, Array | None], shard: Rows, constants: Constants, start: Array
    ) -> tuple[Ranking, Array | None]:
        """One shard's k best classes and, with `normalize`, its peak and mass as (rows, 1, 2)."""
        points, excluded = batch
        no_labels = jnp.full_like(points.time[:, 0], IGNORED, jnp.int32)
        queries = plan.formula.queries(points, no_labels, excluded)
        best, summary = shard_top_k(
            plan.backend, plan.formula, plan.table(head), k, queries, shard, constants, start, normalize
        )
        if summary is None:
            return best, None
        return best, jnp.stack([summary.peak, summary.mass], axis=1)[:, None]

    def overall_best(
        table: Rows, x: Array, excluded: Array | None, constants: Constants
    ) -> tuple[Array, ...]:
        if x.size == 0:
            scores, ids = jnp.zeros(shape, constants.c.dtype), jnp.zeros(shape, jnp.int32)
            return (scores, ids, scores[..., :1]) if normalize else (scores, ids)
        rows = plan.rows.flatten(x)
        points = head.points(pad_rows(rows, layout.batch_shards), constants.c)
        if excluded is not None:
            excluded = pad_rows(plan.rows.flatten(excluded), layout.batch_shards)
        # The shards' results are joined along axis 1, so the candidates are (rows, shards · k).
        side_by_side = P(layout.batch_axes or None, layout.class_axes or None)
        on_devices = plan.on_each_device(device_best, head, side_by_side)
        candidates, summaries = on_devices((points, excluded), table, constants)
        scores, ids = best_of(k, candidates)
        if excluded is not None:
            ids = jnp.where(scores == -jnp.inf, IGNORED, ids)
        results: tuple[Array, ...] = scores, ids
        if summaries is not None:
            log_p, logsumexp = _normalized(scores, peaks=summaries[..., 0], masses=summaries[..., 1])
            results = log_p, ids, logsumexp
        return tuple(plan.rows.restore(result[: len(rows)]) for result in results)

    arrays = lax.stop_gradient((head.table(), x, excluded, constants))
    return layout.run(overall_best, *arrays, out_spec=(*spec_of(x)[:-1], None))


def _normalized(scores: Array, peaks: Array, masses: Array) -> tuple[Array, Array]:
    """Normalises scores, given each shard's largest logit and its Σ exp(logit − peak): (rows, shards)."""
    peak = peaks.max(axis=1, keepdims=True)
    mass = jnp.sum(masses * jnp.exp(peaks - peak), axis=1, keepdims=True)
    # The peak's own class adds 1 to the mass. The floor is for a row that excludes every class.
    log_mass = jnp.log(jnp.maximum(mass, 1))
    return (scores - peak) - log_mass, peak + log_mass
