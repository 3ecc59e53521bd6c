"""The mathematics of one tile of rows × classes. Every backend runs these same functions.

    logit[b, k] = scale[k] · link(time[k] · X₀[b] + space[k] · X_s[b]) + offset[k]

X₀ and X_s are the time and space coordinates of row b's point X (`Queries`). Class k has the vector
W = (time, space), a scale and an offset (`Planes`). So the link's argument is X · W. With a soft cap,
each such logit z then becomes softcap · tanh(z / softcap).

A row may have several labels. Its first is left out of every sum here: the loss scores it separately, at full
precision. Any further ones are summed like all other classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from hypdist.choices import Precision
from hypdist.kernels import products
from hypdist.kernels.links import Link
from hypdist.manifolds.unit import Points

NO_LOGIT = -1e30
"""The running maximum before any class is seen. Unlike −∞, it can be subtracted from itself."""

Ranking = tuple[Array, Array]
"""Scores and class ids, (batch, k) each, best first."""


class Planes(NamedTuple):
    """Some classes, as the four terms of the logit's formula. Every head turns its parameters into these."""

    time: Array  # (classes,)
    space: Array  # (classes, dim)
    scale: Array  # (classes,)
    offset: Array  # (classes,)


class WeightedPlanes(NamedTuple):
    """Stands in for `Planes` in a sampled softmax with a soft cap.

    A sample's log-weights are added after the cap, so they cannot be part of `offset`. They get no gradient.
    """

    time: Array
    space: Array
    scale: Array
    offset: Array
    log_weight: Array  # (classes,)


def log_weights(planes: Planes) -> Array | None:
    """What is added to each class's logit after the soft cap, if anything."""
    return getattr(planes, "log_weight", None)


class Queries(NamedTuple):
    """Rows of the batch."""

    time: Array  # (batch,)
    space: Array  # (batch, dim)
    floor: Array  # (batch,): the least product that rounding leaves meaningful
    labels: Array  # (batch,) int32: each row's first label, or −1
    excluded: tuple[Array, ...] = ()
    """Further classes that each row leaves out, or −1; (batch,) each."""


class Ranked(NamedTuple):
    """The labels whose ranks are being counted."""

    labels: Array  # (batch, labels a row) int32
    logits: Array  # (batch, labels a row)
    excluded: Array | None  # (batch, width) int32: the classes that each row does not count, without repeats

    def counted_from(self, first: Array) -> Ranked:
        """With the ids as positions in the block whose first class is `first`. Most are then outside it."""
        excluded = None if self.excluded is None else self.excluded - first
        return Ranked(self.labels - first, self.logits, excluded)


def ahead(logits: Array, ids: Array, label_logit: Array, label: Array) -> Array:
    """1 for each class that is ahead of the label, and else 0, in float32.

    A tie goes to the lower id, and a NaN against the label.
    """
    behind = (logits < label_logit) | ((logits == label_logit) & (ids > label))
    return jnp.where(behind | (ids == label), jnp.float32(0), jnp.float32(1))


class Scored(NamedTuple):
    """A tile's logits, and the intermediates that their gradient needs; (batch, classes) each."""

    logits: Array
    value: Array  # link(X · W)
    slope: Array  # link′(X · W)
    cap_slope: Array | None  # the soft cap's derivative, if there is a cap


class Summary(NamedTuple):
    """For each row, what the loss needs to know of some classes."""

    peak: Array  # the largest logit
    mass: Array  # Σ exp(logit − peak)
    total: Array  # Σ logit with label smoothing, Σ softplus(logit) for the binary loss, else zero

    @classmethod
    def empty(cls, like: Array) -> Summary:
        return cls(jnp.full_like(like, NO_LOGIT), jnp.zeros_like(like), jnp.zeros_like(like))

    def merge(self, other: Summary) -> Summary:
        peak = jnp.maximum(self.peak, other.peak)
        mass = self.mass * jnp.exp(self.peak - peak) + other.mass * jnp.exp(other.peak - peak)
        return Summary(peak, mass, self.total + other.total)

    def merged(self) -> Summary:
        """Merges summaries that are stacked along the first axis."""
        peak = self.peak.max(0)
        return Summary(peak, jnp.sum(self.mass * jnp.exp(self.peak - peak), 0), self.total.sum(0))


class Slopes(NamedTuple):
    """The gradient of a per-row scalar with respect to that row's `Queries.time` and `Queries.space`."""

    time: Array  # (batch,)
    space: Array  # (batch, dim)

    @classmethod
    def zeros(cls, queries: Queries) -> Slopes:
        return cls(jnp.zeros_like(queries.time), jnp.zeros_like(queries.space, queries.time.dtype))

    def times(self, factor: Array) -> Slopes:
        return Slopes(factor * self.time, factor[..., None] * self.space)


class Linearized(NamedTuple):
    """A summary, with the gradients of its `mass` and `total` with respect to the rows.

    A gradient is None if the loss does not use that sum, or if the backend leaves it to the backward pass.
    """

    summary: Summary
    mass: Slopes | None
    total: Slopes | None

    def merge(self, other: Linearized) -> Linearized:
        summary = self.summary.merge(other.summary)
        slopes = jax.tree.map(jnp.add, self._at(summary.peak), other._at(summary.peak))
        return Linearized(summary, *slopes)

    def merged(self) -> Linearized:
        """Merges several that are stacked along the first axis."""
        summary = self.summary.merged()
        return Linearized(summary, *jax.tree.map(lambda parts: parts.sum(axis=0), self._at(summary.peak)))

    def pull_back(self, cotangent: Summary) -> Slopes:
        """The rows' gradient. `cotangent.mass` is the cotangent of Σ exp(logit − cotangent.peak)."""
        pairs = zip(self._at(cotangent.peak), (cotangent.mass, cotangent.total), strict=True)
        parts = [slopes.times(weights) for slopes, weights in pairs if slopes is not None]
        return jax.tree.map(lambda *each: sum(each), *parts)

    def _at(self, peak: Array) -> tuple[Slopes | None, Slopes | None]:
        """The gradients of `mass` and `total`, with the mass rescaled to Σ exp(logit − peak)."""
        if self.mass is None:
            return None, self.total
        return self.mass.times(jnp.exp(self.summary.peak - peak)), self.total


class Gradients(NamedTuple):
    """A tile's share of the gradient."""

    rows: Slopes | None
    """None from a backend that has found them in its forward pass."""
    planes: Planes


@dataclasses.dataclass(frozen=True)
class Formula:
    """Computes a tile's logits, their summary and its gradients. Its fields are fixed at compile time.

    A backend may override methods with faster equivalents: see `Backend.spelled`.
    """

    link: Link
    precision: Precision = "highest"
    smoothing: bool = False
    """Whether the softmax loss has label smoothing, and so needs the sum of the logits."""
    binary: bool = False
    """Whether the loss is the binary cross-entropy, and not the softmax's."""
    softcap: float | None = None
    """The bound that the logits approach, if there is one."""

    def respelled(self, spelling: type[Formula]) -> Formula:
        """The same fields in another subclass."""
        return spelling(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)})

    def log(self, x: Array) -> Array:
        return jnp.log(x)

    def exp(self, x: Array) -> Array:
        """eˣ. An override need only be right for x up to about 0, as results for larger x are masked out."""
        return jnp.exp(x)

    def stored(self, tile: Array) -> Array:
        """Marks an intermediate that is worth computing once and storing."""
        return tile

    @property
    def weighs_for_free(self) -> bool:
        """Whether a weighted `sum_rows` costs no more than a plain one."""
        return False

    @property
    def row_axis(self) -> int:
        """Which of a tile's axes runs over the batch."""
        return 0

    def of_rows(self, vector: Array) -> Array:
        """An entry for each row, spread over the tile."""
        return vector[:, None]

    def of_classes(self, vector: Array) -> Array:
        return vector[None, :]

    def sum_rows(self, weights: Array, tile: Array) -> Array:
        """For each class, the weighted sum over the rows."""
        return jnp.sum(self.of_rows(weights) * tile, axis=self.row_axis)

    def sum_classes(self, weights: Array, tile: Array) -> Array:
        """For each row, the weighted sum over the classes."""
        return jnp.sum(tile * self.of_classes(weights), axis=1)

    def queries(self, points: Points, labels: Array, excluded: Array | None = None) -> Queries:
        """Packs points as `Queries`, with the floor that this link and precision need.

        `labels` has each row's first label, and `excluded`, (batch, width), the other classes it leaves out.
        """
        floor = self.link.floor(points, products.rounding(self.precision, points.space.dtype))
        columns = () if excluded is None else jnp.unstack(excluded, axis=1)
        return Queries(points.time[:, 0], points.space, lax.stop_gradient(floor[:, 0]), labels, columns)

    def rounded(self, queries: Queries) -> Queries:
        """With `space` as a bfloat16 product reads it, which spares each tile the conversion."""
        if self.precision != "bfloat16":
            return queries
        return queries._replace(space=queries.space.astype(jnp.bfloat16))

    def product(self, left: Array, right: Array, contract: tuple[int, int], dtype: DTypeLike) -> Array:
        return products.product(left, right, contract, self.precision, dtype)

    def spatial(self, queries: Queries, planes: Planes) -> Array:
        """X_s · W_s, (batch, classes)."""
        return self.product(queries.space, planes.space, (1, 1), queries.time.dtype)

    def argument(self, queries: Queries, planes: Planes, spatial: Array | None = None) -> Array:
        """X · W. Time is a rank-one term, so the product keeps the width `dim`."""
        spatial = self.spatial(queries, planes) if spatial is None else spatial
        return spatial + self.of_rows(queries.time) * self.of_classes(planes.time)

    def logits(self, queries: Queries, planes: Planes, spatial: Array | None = None) -> Scored:
        a = self.argument(queries, planes, spatial)
        value, slope = self.link(a, self.of_rows(queries.floor), self.log)
        value = self.stored(value)
        logits = self.of_classes(planes.scale) * value + self.of_classes(planes.offset)
        if self.softcap is None:
            return Scored(logits, value, slope, None)
        tanh = self.stored(jnp.tanh(logits * (1 / self.softcap)))
        logits = self.softcap * tanh
        if (log_weight := log_weights(planes)) is not None:
            logits += self.of_classes(log_weight)
        return Scored(logits, value, slope, 1 - tanh * tanh)

    def capped(self, logits: Array, planes: Planes) -> Array:
        """Applies any soft cap to logits outside a tile, each of which has its own class in `planes`."""
        if self.softcap is None:
            return logits
        logits = self.softcap * jnp.tanh(logits * (1 / self.softcap))
        log_weight = log_weights(planes)
        return logits if log_weight is None else logits + log_weight

    def paired_logits(self, queries: Queries, planes: Planes) -> Array:
        """Each row's logits for a few classes of its own, rounded and floored as in a tile.

        The fields of `planes` start with the axes (batch, classes per row), which is the result's shape.
        """
        rows, classes = queries.space[:, None], planes.space
        if self.precision == "bfloat16":  # It has 8 bits of exponent and 7 of mantissa.
            rows, classes = (lax.reduce_precision(operand, 8, 7) for operand in (rows, classes))
        a = jnp.sum(rows * classes, axis=-1) + queries.time[:, None] * planes.time
        return self.capped(planes.scale * self.link.apply(a, queries.floor[:, None]) + planes.offset, planes)

    def softplus(self, z: Array) -> Array:
        # For most classes e is so small that 1 + e rounds to 1, yet their sum matters. Not every backend can
        # compile log1p, so a small e takes its series.
        e = self.exp(-jnp.abs(z))
        small = e < float(jnp.finfo(z.dtype).eps) ** (1 / 4)
        series = e * (1 + e * (e * (1 / 3 - e / 4) - 1 / 2))
        return jnp.where(z < 0, 0, z) + jnp.where(small, series, self.log(1 + e))

    def sigmoid(self, z: Array) -> Array:
        e = self.exp(-jnp.abs(z))
        return jnp.where(z < 0, e, 1) / (1 + e)

    def counted(self, queries: Queries, ids: Array) -> Array:
        """The mask of the logits that enter the sums: all but padding, first labels and excluded classes."""
        counted = self.of_classes(ids) >= 0
        for left_out in (queries.labels, *queries.excluded):
            counted &= self.of_classes(ids) != self.of_rows(left_out)
        return counted

    def summarize(
        self, queries: Queries, planes: Planes, ids: Array, spatial: Array | None = None
    ) -> Summary:
        """The forward pass over a tile: each row's `Summary` of these classes.

        `ids` holds each class's global id, or −1 for padding. `spatial` is computed unless it is given.
        """
        logits = self.logits(queries, planes, spatial).logits
        counted = self.counted(queries, ids)
        if self.binary:
            total = jnp.sum(jnp.where(counted, self.softplus(logits), 0), axis=1)
            return Summary.empty(total)._replace(total=total)
        masked = jnp.where(counted, logits, -jnp.inf)
        peak = jnp.maximum(jnp.max(masked, axis=1), NO_LOGIT)
        mass = jnp.sum(self.exp(masked - self.of_rows(peak)), axis=1)
        total = jnp.sum(jnp.where(counted, masked, 0), axis=1) if self.smoothing else jnp.zeros_like(mass)
        return Summary(peak, mass, total)

    def pull_back(
        self, queries: Queries, planes: Planes, ids: Array, cotangent: Summary, spatial: Array | None = None
    ) -> tuple[Array, Callable[[], Planes]]:
        """The elementwise part of the backward pass, which recomputes the tile's logits.

        Returns the gradient with respect to a = X · W, and a function that computes the gradients of the
        classes' `time`, `scale` and `offset`. That of `space` takes a matrix product, which the caller makes.
        The `peak` of `cotangent` is at least the forward pass's.
        """
        logits, value, slope, cap_slope = self.logits(queries, planes, spatial)
        # A logit's gradient is its row's cotangent (`weights`) times the derivative of the logit's term in
        # that row's sum (`shares`).
        if self.binary:
            weights, shares = cotangent.total, self.sigmoid(logits)
        else:
            weights, shares = cotangent.mass, self.exp(logits - self.of_rows(cotangent.peak))
        # The weights stay separate only if `sum_rows` applies them for free and no smoothing term is added.
        if self.smoothing or not self.weighs_for_free:
            weights, shares = jnp.ones_like(weights), self.of_rows(weights) * shares
        if self.smoothing:
            shares += self.of_rows(cotangent.total)
        if cap_slope is not None:
            shares *= cap_slope
        shares = self.stored(jnp.where(self.counted(queries, ids), shares, 0))
        d_a = shares * slope * self.of_classes(planes.scale) * self.of_rows(weights)

        def of_planes() -> Planes:
            pairs = (queries.time, d_a), (weights, shares * value), (weights, shares)
            d_time, d_scale, d_offset = (self.sum_rows(*pair) for pair in pairs)
            return Planes(d_time, None, d_scale, d_offset)  # type: ignore[arg-type]

        return d_a, of_planes

    def gradients(
        self, queries: Queries, planes: Planes, ids: Array, cotangent: Summary, spatial: Array | None = None
    ) -> Gradients:
        """The backward pass over a tile: `pull_back`, then the products for the rows and the classes."""
        d_a, of_planes = self.pull_back(queries, planes, ids, cotangent, spatial)
        return Gradients(
            Slopes(self.sum_classes(planes.time, d_a), self.product(d_a, planes.space, (1, 0), d_a.dtype)),
            of_planes()._replace(space=self.product(d_a, queries.space, (0, 0), d_a.dtype)),
        )
