"""A plain weight matrix in the place of a head, as tied embeddings need."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.heads.euclidean import EuclideanHead
from hypdist.kernels.blocks import Rows
from hypdist.kernels.tile import Planes
from hypdist.sharding.layout import Axes, Layout, mesh_of, pad_rows, spec_of
from hypdist.sharding.mesh import MODEL
from hypdist.sharding.table import Embedding

HeadLike = Head | Embedding | nnx.Variable | ArrayLike


class MatrixHead(EuclideanHead):
    """Wraps a matrix as a head: logit = x · z for each row z. Gradients flow through to the matrix."""

    class_dims: ClassVar[dict[str, int]] = {"kernel": 0}

    def __init__(self, matrix: Array, classes: int, class_axis: Axes) -> None:
        # This skips `EuclideanHead.__init__`, which would draw a new kernel.
        Head.__init__(self, matrix.shape[1], classes, class_axis=class_axis)
        shards = Layout.on(mesh_of(matrix), class_axis).class_shards
        self.kernel = nnx.Param(pad_rows(matrix, shards))

    def planes(self, rows: Rows, c: Array) -> Planes:
        zeros = jnp.zeros_like(rows["kernel"][:, 0])
        return Planes(time=zeros, space=rows["kernel"], scale=zeros + 1, offset=zeros)


def as_head(head: HeadLike) -> Head:
    """Returns a head as it is, and wraps a matrix, an nnx parameter or an `Embedding` as one."""
    if isinstance(head, Head):
        return head
    if isinstance(head, Embedding):
        wrapped = MatrixHead(head.embedding[...], head.num_classes, head.class_axis)
        wrapped.touched = head.touched  # Inside `touched_rows`, the matrix has only these rows.
        return wrapped
    matrix = head[...] if isinstance(head, nnx.Variable) else head
    if len(getattr(matrix, "shape", ())) != 2:
        found = getattr(matrix, "shape", type(matrix).__name__)
        raise UsageError(f"head must be a hypdist head, or a matrix (classes, dim), not {found}")
    matrix = jnp.asarray(matrix)
    annotation = head.get_metadata().get("out_sharding") if isinstance(head, nnx.Variable) else None
    return MatrixHead(matrix, len(matrix), _row_axes(matrix, annotation))


def _row_axes(matrix: Array, annotation: tuple[Axes, ...] | None) -> Axes:
    """The mesh axes that split a matrix's rows.

    An array's JAX type records only the Explicit mesh axes that split it. For Auto axes, this goes by
    `annotation`, the nnx parameter's `out_sharding`, or else assumes the mesh axis `model`.
    """
    if explicit := spec_of(matrix)[0]:
        return explicit
    auto_axes = mesh_of(matrix).auto_axes
    if annotation and annotation[0] in auto_axes:
        return annotation[0]
    return MODEL if MODEL in auto_axes else None
