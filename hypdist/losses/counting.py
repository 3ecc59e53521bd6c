"""The rank of each label among all classes of a sharded head."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.heads.base import Head
from hypdist.heads.matrix import HeadLike, as_head
from hypdist.kernels.blocks import Rows
from hypdist.kernels.counting import Counter, Shard
from hypdist.kernels.selection import Implementation
from hypdist.kernels.tile import Ranked
from hypdist.losses.labels import IGNORED, exclusion_sets, in_range, mask_ignored
from hypdist.losses.plan import BatchAxes, Constants, LossPlan, Options, as_constants
from hypdist.losses.streamed import Targets
from hypdist.manifolds.unit import Points
from hypdist.sharding.layout import pad_rows, spec_of, vary, varying_axes


def label_ranks(
    head: HeadLike,
    x: ArrayLike,
    labels: ArrayLike,
    c: ArrayLike | None = None,
    *,
    exclude: ArrayLike | None = None,
    ignore_index: int | None = None,
    batch_axes: BatchAxes = None,
    precision: Precision = "highest",
    implementation: Implementation = "auto",
    tile: tuple[int, int] | None = None,
) -> Array:
    """Finds each label's exact rank among all classes, without forming the logits.

    The rank is the number of classes ahead of the label, so the best class has rank 0. As in `top_k`, a class
    is ahead if its logit is higher, or equal with a lower id. It is also ahead if either logit is NaN, so a
    model that has diverged ranks its labels last. Each device counts its own classes, in one pass.

    Args:
        head: A head; or a (classes, dim) matrix, an `Embedding`, an `nnx.Embed` or an `nnx.Linear`.
        x: The head's input, (..., head.in_dim); see `lift`.
        labels: Integer class ids, (...), or (..., width) for several a row. −1 means no label.
        c: The curvature is −c. Defaults to the head's own `curvature` if it has one, else to 1.
        exclude: Classes that each row leaves out, such as the items that a user has seen: ids (..., width)
            padded with −1, or any other form that `cross_entropy` takes for labels. A row's own labels stay.
        ignore_index: A further label that means none, such as −100.
        batch_axes: The mesh axes that split the batch, as in `cross_entropy`.
        precision: "highest", "bfloat16x3" or "bfloat16", as in `cross_entropy`.
        implementation: "auto", "xla" or "pallas", as in `cross_entropy`.
        tile: The (rows, classes) that a device scores at a time. By default it is chosen for the device.

    Returns:
        The int32 ranks, shaped like the label ids, with −1 where there is no label.

    Raises:
        ValueError: If a shape is wrong or an id is out of range. If the ids are traced, that row's labels
            instead get the number of classes as their rank, which is a miss at every k.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> classes = jnp.eye(4)  # With this matrix as the head, the logits are x itself.
        >>> x = jnp.array([[1.0, 5.0, 2.0, 7.0]] * 3)
        >>> hypdist.label_ranks(classes, x, [3, 2, 2], exclude=[-1, -1, 1]).tolist()
        [0, 2, 1]
    """
    head = as_head(head)
    x, c = head.checked_input(x, c)
    labels = mask_ignored(labels, ignore_index, (*x.shape[:-1], head.num_classes))
    targets = Targets.checked(labels, exclude, x, head)
    options = Options(batch_axes=batch_axes, precision=precision, implementation=implementation, tile=tile)
    ids_a_row = sum(math.prod(ids.shape[x.ndim - 1 :]) for ids in jax.tree.leaves(targets))
    plan = LossPlan.make(head, x, ranked=ids_a_row, **options)
    return _label_ranks(head, x, targets, as_constants(c, 1.0), plan)


@functools.partial(jax.jit, static_argnames="plan")
def _label_ranks(head: Head, x: Array, targets: Targets, constants: Constants, plan: LossPlan) -> Array:
    layout = plan.layout
    shape = targets.ids.shape

    def device_ranks(batch: tuple[Points, Targets], rows: Rows, constants: Constants, start: Array) -> Array:
        points, (labels, excluded) = batch
        counter = Counter(plan.backend, plan.formula, plan.table(head))
        queries, shard = plan.formula.queries(points, labels[:, 0]), Shard(rows, constants, start)
        logits = lax.psum(counter.label_logits(queries, labels, shard), layout.class_axes)
        ranked = Ranked(labels, vary(logits, varying_axes(queries)), excluded)
        return lax.psum(counter.count_ahead(queries, ranked, shard), layout.class_axes)

    def ranks(table: Rows, x: Array, targets: Targets, constants: Constants) -> Array:
        if x.size == 0:
            return jnp.zeros(shape, jnp.int32)
        rows = plan.rows.flatten(x)
        given, excluded = targets.flat(plan.rows)
        labels, valid = given.astype(jnp.int32), in_range(given, head.num_classes)
        if excluded is not None:
            excluded, valid_exclusions = exclusion_sets(excluded, labels, head.num_classes)
            valid &= valid_exclusions
        points = head.points(pad_rows(rows, layout.batch_shards), constants.c)
        padded = jax.tree.map(lambda ids: pad_rows(ids, layout.batch_shards), Targets(labels, excluded))
        on_devices = plan.on_each_device(device_ranks, head, layout.batch_spec)
        counts = on_devices((points, padded), table, constants)[: len(rows)]
        counts = jnp.where(valid[:, None], counts, head.num_classes)
        is_none = (labels == IGNORED) & (given < 0)  # An unsigned id may have wrapped around to −1.
        return plan.rows.restore(jnp.where(is_none, IGNORED, counts)).reshape(shape)

    arrays = lax.stop_gradient((head.table(), x, targets, constants))
    return layout.run(ranks, *arrays, out_spec=spec_of(x)[:-1])
