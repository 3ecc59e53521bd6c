"""A plain weight matrix in the place of a head, as a language model's output layer is."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from hypdist.errors import UsageError
from hypdist.heads.base import Head
from hypdist.heads.euclidean import EuclideanHead
from hypdist.kernels.blocks import Rows
from hypdist.kernels.tile import Planes
from hypdist.sharding.layout import Axes, Layout, axis_names, mesh_of, round_up, spec_of
from hypdist.sharding.mesh import MODEL
from hypdist.sharding.table import Embedding

Weights = nnx.Variable | ArrayLike
HeadLike = Head | Embedding | nnx.Embed | nnx.Linear | Weights


class MatrixHead(EuclideanHead):
    """Presents a model's own output matrix as a head: logit = x · z + bias, for each class's vector z.

    It has no weights of its own. Make it inside the function that you differentiate, and gradients reach
    the matrix and the bias, in their own types. The losses read a block of classes at a time, so the matrix
    is never transposed or widened whole. It is copied only if its classes do not divide among their devices.

    Args:
        matrix: An array or an nnx parameter, (classes, dim), of any floating type; or an `Embedding`.
        bias: An array or an nnx parameter, with an entry for each class.
        transposed: Whether the matrix is (dim, classes), as the kernel of a Flax `Linear` or `Dense` is.
        num_classes: How many of the matrix's classes are real, if the rest are padding. By default all are.
        class_axis: The mesh axis, or axes, that split the classes. None replicates them. "auto" follows the
            matrix's Explicit axes; on Auto axes, an nnx parameter's `out_sharding`, or else the axis `model`.

    Raises:
        ValueError: If a shape is wrong.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> kernel = jnp.ones((2, 3), jnp.bfloat16)  # (dim, classes)
        >>> head = hypdist.heads.MatrixHead(kernel, jnp.array([0.0, 5.0, 1.0]), transposed=True)
        >>> hypdist.top_k(head, jnp.ones(2), k=2)[1].tolist()
        [1, 2]
    """

    def __init__(
        self,
        matrix: Embedding | Weights,
        bias: Weights | None = None,
        *,
        transposed: bool = False,
        num_classes: int | None = None,
        class_axis: Axes = "auto",
    ) -> None:
        self.class_dim = int(transposed)
        self.has_bias = bias is not None
        if isinstance(matrix, Embedding):
            if transposed:
                raise UsageError("an Embedding is (classes, dim), so leave out transposed=True")
            if self.has_bias and matrix.touched is not None:
                raise UsageError(
                    "touched_rows cannot narrow a bias beside an Embedding; use a LinearHead and its lookup"
                )
            kernel, classes, own_axes = matrix.embedding[...], matrix.num_classes, matrix.class_axis
        else:
            kernel = _checked_matrix(matrix)
            classes, own_axes = kernel.shape[self.class_dim], _class_axes(matrix, kernel, self.class_dim)
        if num_classes is not None and not 0 < num_classes <= classes:
            raise UsageError(f"num_classes must be from 1 to the matrix's {classes}, not {num_classes}")
        class_axis = own_axes if class_axis == "auto" else class_axis
        # This skips `EuclideanHead.__init__`, which would draw a new kernel.
        Head.__init__(self, kernel.shape[1 - self.class_dim], num_classes or classes, class_axis=class_axis)
        if isinstance(matrix, Embedding):
            self.touched = matrix.touched  # Inside `touched_rows`, the matrix has only these rows.

        layout = Layout.on(mesh_of(kernel), class_axis)
        stored = round_up(kernel.shape[self.class_dim], layout.class_shards)
        self.kernel = nnx.Param(_padded(kernel, self.class_dim, stored, layout))
        if bias is not None:
            vector = _array(bias)
            if vector.shape not in ((classes,), (self.num_classes,)):
                raise UsageError(f"bias must have the shape ({classes},), one a class, not {vector.shape}")
            self.bias = nnx.Param(_padded(vector, 0, stored, layout))

    @property
    def class_dims(self) -> dict[str, int]:  # type: ignore[override]
        return {"kernel": self.class_dim} | ({"bias": 0} if self.has_bias else {})

    def checked_input(self, x: ArrayLike, c: ArrayLike | None) -> tuple[Array, Array]:
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.in_dim,):
            remedy = f"pass x of shape (..., {self.in_dim})"
            if x.shape[-1:] == (self.num_classes,):
                remedy = f"pass hypdist.heads.MatrixHead(matrix, transposed={not self.class_dim})"
            raise UsageError(
                f"x has shape {x.shape}, but the matrix was read as {self.num_classes} classes of dim "
                f"{self.in_dim}; {remedy}"
            )
        return super().checked_input(x, c)

    def planes(self, rows: Rows, c: Array) -> Planes:
        zeros = jnp.zeros_like(rows["kernel"][:, 0])
        return Planes(time=zeros, space=rows["kernel"], scale=zeros + 1, offset=rows.get("bias", zeros))


def as_head(head: HeadLike) -> Head:
    """Returns a head as it is, and wraps a matrix, or a layer that is no more than one, as a `MatrixHead`."""
    if isinstance(head, Head):
        return head
    # Not their subclasses, which may compute something else, as `nnx.LoRALinear` does.
    if type(head) is nnx.Linear:
        return MatrixHead(head.kernel, head.bias, transposed=True)
    if type(head) is nnx.Embed:
        return MatrixHead(head.embedding)
    return MatrixHead(head)  # type: ignore[arg-type]


def _array(weights: Weights) -> Array:
    return jnp.asarray(weights[...] if isinstance(weights, nnx.Variable) else weights)


def _checked_matrix(matrix: Weights) -> Array:
    if len(getattr(matrix, "shape", ())) != 2:
        found = getattr(matrix, "shape", type(matrix).__name__)
        raise UsageError(
            f"head must be a hypdist head, nnx.Linear, nnx.Embed or a matrix (classes, dim), not {found}"
        )
    return _array(matrix)


def _class_axes(matrix: Weights, values: Array, class_dim: int) -> Axes:
    """The mesh axes that split a matrix's classes.

    An array's JAX type records only the Explicit mesh axes that split it. For Auto axes, this goes by the
    nnx parameter's `out_sharding`, or else assumes the mesh axis `model`.
    """
    if explicit := spec_of(values)[class_dim]:
        return explicit
    auto_axes = mesh_of(values).auto_axes
    annotation = matrix.get_metadata().get("out_sharding") if isinstance(matrix, nnx.Variable) else None
    if isinstance(annotation, NamedSharding):
        annotation = annotation.spec
    annotated = axis_names(annotation[class_dim]) if annotation and class_dim < len(annotation) else ()
    if annotated and set(annotated) <= set(auto_axes):
        return annotated
    return MODEL if MODEL in auto_axes else None


def _padded(array: Array, class_dim: int, classes: int, layout: Layout) -> Array:
    """With zeros for further classes, up to `classes`."""
    if array.shape[class_dim] == classes:
        return array
    widths = [(0, classes - size if dim == class_dim else 0) for dim, size in enumerate(array.shape)]
    return layout.run(
        lambda array: jnp.pad(array, widths), array, out_spec=tuple(layout.class_spec(class_dim))
    )
