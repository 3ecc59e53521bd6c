"""The static choices behind one pass of a batch over a sharded head."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypedDict, cast, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hypdist.choices import Precision
from hypdist.errors import UsageError, require_choice
from hypdist.heads.base import Head, planes_in
from hypdist.kernels.backend import Backend
from hypdist.kernels.blocks import Rows, Shape, Table
from hypdist.kernels.selection import Implementation, select
from hypdist.kernels.stream import Walk
from hypdist.kernels.tile import Formula, Planes, WeightedPlanes
from hypdist.kernels.workload import Device, Workload
from hypdist.losses.flattening import Flattening
from hypdist.sharding.layout import (
    Axes,
    Layout,
    Result,
    axis_names,
    checked_axes,
    spec_of,
    vary,
    varying_axes,
)

LOG_WEIGHT = "log_weight"
"""The key under which a sampled softmax puts `Sample.log_weights` among the head's parameter arrays."""


class Constants(NamedTuple):
    """The scalars that all rows and classes share. They are traced, and get gradients."""

    c: Array
    logit_scale: Array
    logit_bias: Array


def as_constants(c: Array, logit_scale: ArrayLike, logit_bias: ArrayLike = 0) -> Constants:
    """Checks that the scale and the bias are scalars, and casts them to the type of c."""
    for name, value in (("logit_scale", logit_scale), ("logit_bias", logit_bias)):
        if jnp.shape(value) != ():
            raise UsageError(f"{name} must be one number, not an array of shape {jnp.shape(value)}")
    return Constants(c, jnp.asarray(logit_scale, c.dtype), jnp.asarray(logit_bias, c.dtype))


BatchAxes = Axes | P
"""The mesh axes that split a batch, or the partition spec of its leading axes."""


class Options(TypedDict, total=False):
    """The keywords that every loss has."""

    batch_axes: BatchAxes
    precision: Precision
    implementation: Implementation
    tile: tuple[int, int] | None


@dataclasses.dataclass(frozen=True)
class LossPlan:
    """The mesh axes, backend and formula of one loss or ranking. It is a static argument of `jit`."""

    layout: Layout
    rows: Flattening
    backend: Backend
    formula: Formula
    sampled: bool

    @classmethod
    def make(
        cls,
        head: Head,
        x: Array,
        *,
        batch_axes: BatchAxes = None,
        precision: Precision = "highest",
        implementation: Implementation = "auto",
        tile: tuple[int, int] | None = None,
        smoothing: bool = False,
        binary: bool = False,
        softcap: float | None = None,
        sampled: bool = False,
        k: int = 0,
        ranked: int = 0,
    ) -> LossPlan:
        """Chooses the backend and tile for scoring x with this head. `k` and `ranked` are `Workload`'s."""
        require_choice("precision", precision, get_args(Precision))
        layout, rows = _placement(head, x, batch_axes)
        device = Device.of(layout.mesh)
        local_rows = max(1, -(-rows.size // layout.batch_shards))  # Rounded up.
        local_shape = Shape(local_rows, head.padded_classes // layout.class_shards)
        formula = Formula(head.link, precision, smoothing, binary, softcap)
        spans_processes = jax.process_count() > 1 and layout.mesh.size > jax.local_device_count()
        competing_devices = device.working_at_once(layout.mesh.size)
        dtype = jnp.dtype(head.compute_dtype(x))
        workload = Workload(
            device, local_shape, head.dim, formula, dtype, spans_processes, k, competing_devices, ranked
        )
        backend = select(implementation, workload, tile)
        backend_formula = backend.spelled(formula)  # The same mathematics, written to be fast there.
        return cls(layout, rows, backend, backend_formula, sampled)

    def _class_dims(self, head: Head) -> dict[str, int]:
        return head.class_dims | ({LOG_WEIGHT: 0} if self.sampled else {})

    def table(self, head: Head) -> Table:
        """Tells the kernels how to read one shard of the head, and how to turn its classes into `Planes`.

        The logit scale, the bias and a sample's log-weights are folded into the planes' scale and offset.
        Under a soft cap the log-weights stay apart.
        """
        # The custom VJP calls `planes` after this trace has ended, so closing over the head's arrays would
        # leak tracers.
        head_without_arrays = jax.tree.map(lambda _: None, head)

        def planes(rows: Rows, constants: Constants) -> Planes:
            c, logit_scale, shift = constants
            if self.sampled and self.formula.softcap is None:
                shift = shift + rows[LOG_WEIGHT].astype(c.dtype)
            unscaled = planes_in(head_without_arrays, rows, c)
            scaled = unscaled._replace(
                scale=logit_scale * unscaled.scale, offset=logit_scale * unscaled.offset + shift
            )
            if self.sampled and self.formula.softcap is not None:
                log_weight = lax.stop_gradient(rows[LOG_WEIGHT].astype(c.dtype))
                return cast(Planes, WeightedPlanes(*scaled, log_weight))
            return scaled

        local_classes = head.padded_classes // self.layout.class_shards
        return Table(
            planes, self._class_dims(head), head.num_classes, local_classes, self.backend.block.classes
        )

    def walk(self, head: Head) -> Walk:
        """The kernels' forward and backward loops over one shard of the head."""
        return Walk(self.backend, self.formula, self.table(head))

    def table_specs(self, head: Head) -> dict[str, P]:
        """The partition spec of each of the table's arrays."""
        return {name: self.layout.class_spec(dim) for name, dim in self._class_dims(head).items()}

    def on_each_device(
        self, function: Callable[..., Result], head: Head, out_specs: object, table_specs: object = None
    ) -> Callable[[object, object, Constants], Result]:
        """Wraps `function(batch, shard, constants, start)` in a `shard_map` over (batch, table, constants).

        Each device gets its rows of the batch, its shard of the table, and `start`, its first class id.

        The batch, the constants and `start` are cast to varying (`vary`) before `function` runs. The gradient
        of that cast is a sum across devices. Left to JAX, the cast and so the sum would happen in each
        iteration of the kernels' loops.

        Pass `table_specs` if the table comes with further arrays, such as an optimizer's state.
        """
        layout = self.layout

        def run(batch: object, shard: object, constants: Constants) -> Result:
            start = layout.first_class(head.padded_classes // layout.class_shards)
            axes = varying_axes((batch, shard, constants)).union(layout.class_axes, layout.batch_axes)
            batch, constants, start = vary((batch, constants, start), axes)
            return function(batch, shard, constants, start)

        in_specs = (layout.batch_spec, table_specs or self.table_specs(head), P())
        return layout.shard_map(run, in_specs, out_specs, check_vma=self.backend.tracks_varying_axes)


def _placement(head: Head, x: Array, batch_axes: BatchAxes) -> tuple[Layout, Flattening]:
    """The roles of the mesh axes, and an order of x's rows that suits the way that x is split already."""
    shape = x.shape[:-1]
    if isinstance(batch_axes, P):
        layout, given = head.layout(), tuple(batch_axes)
        if any(given[len(shape) :]):
            raise UsageError(f"batch_axes={batch_axes} splits more than the leading axes of x, {shape}")
        entries = (given + (None,) * len(shape))[: len(shape)]
        spec: tuple[Axes, ...] = tuple(checked_axes(layout.mesh, axes, "batch_axes") for axes in entries)
    else:
        layout, spec = head.layout(batch_axes), spec_of(x)[:-1]
    # The batch axes that do not split x yet come last, where they only divide each device's own rows.
    splitting = {name for axes in spec for name in axis_names(axes)}
    ordered = sorted(layout.batch_axes, key=lambda name: name not in splitting)
    layout = dataclasses.replace(layout, batch_axes=tuple(ordered))
    return layout, Flattening.of(shape, spec, layout)
