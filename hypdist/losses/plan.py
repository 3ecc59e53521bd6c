"""The static choices behind one pass of a batch over a sharded head."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from hypdist.errors import UsageError, require_choice
from hypdist.heads.base import Head, planes_in
from hypdist.kernels.backend import Backend, Xla
from hypdist.kernels.blocks import Rows, Shape, Table
from hypdist.kernels.cpu import CpuFormula
from hypdist.kernels.selection import Device, Implementation, select
from hypdist.kernels.tile import Formula, Planes, Precision
from hypdist.sharding.layout import Axes, Layout, vary, varying_axes

Constants = tuple[Array, Array]
"""c and the logit scale."""


def as_constants(c: Array, logit_scale: Any) -> Constants:
    if jnp.shape(logit_scale) != ():
        raise UsageError(f"logit_scale must be one number, not an array of shape {jnp.shape(logit_scale)}")
    return c, jnp.asarray(logit_scale, c.dtype)


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: Layout
    backend: Backend
    formula: Formula

    @classmethod
    def make(
        cls,
        head: Head,
        x: Array,
        *,
        batch_axes: Axes,
        precision: Precision,
        implementation: Implementation,
        tile: tuple[int, int] | None,
        smoothing: bool = False,
    ) -> Plan:
        require_choice("precision", precision, get_args(Precision))
        layout = head.layout(batch_axes)
        device = Device.of(layout.mesh)
        rows = max(1, -(-math.prod(x.shape[:-1]) // layout.batch_shards))
        work = Shape(rows, head.padded_classes // layout.class_shards)
        backend = select(implementation, device, work, head.dim, tile)
        formula = CpuFormula if device.platform == "cpu" and isinstance(backend, Xla) else Formula
        return cls(layout, backend, formula(head.link, precision, smoothing))

    def table(self, head: Head) -> Table:
        # The backward pass outlives this trace, so it may hold the head's settings but not its arrays.
        settings = jax.tree.map(lambda _: None, head)

        def planes(rows: Rows, constants: Constants) -> Planes:
            c, logit_scale = constants
            planes = planes_in(settings, rows, c)
            return planes._replace(scale=logit_scale * planes.scale, offset=logit_scale * planes.offset)

        local_classes = head.padded_classes // self.layout.class_shards
        return Table(planes, head.class_dims, head.num_classes, local_classes, self.backend.block.classes)

    def on_each_device(
        self, function: Callable[..., Any], head: Head, out_spec: P
    ) -> Callable[[Any, Rows, Constants], Any]:
        """Runs `function(rows of the batch, shard of the table, constants, first class id)` on each device.

        All but the shard are marked as varying on entry, so their gradients are summed over the mesh
        once, outside the kernels' loops.
        """
        layout = self.layout

        def run(batch: Any, shard: Rows, constants: Constants) -> Any:
            first = layout.first_class(head.padded_classes // layout.class_shards)
            axes = varying_axes((batch, shard, constants)).union(layout.class_axes, layout.batch_axes)
            batch, constants, first = vary((batch, constants, first), axes)
            return function(batch, shard, constants, first)

        table_specs = {name: layout.class_spec(dim) for name, dim in head.class_dims.items()}
        in_specs = (layout.batch_spec, table_specs, P())
        return layout.shard_map(run, in_specs, out_spec, check_vma=self.backend.tracks_varying_axes)
