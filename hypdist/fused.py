"""A training step that updates a head while its gradient is being made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from hypdist.errors import UsageError, require_choice
from hypdist.heads.base import Head
from hypdist.heads.matrix import MatrixHead
from hypdist.losses.binary import binary_call
from hypdist.losses.softmax import softmax_call
from hypdist.losses.streamed import Call
from hypdist.losses.updating import Updated, update_while_scoring
from hypdist.optim.in_place import InPlace
from hypdist.sharding.table import tables_in

__all__ = ["fused_step"]

Model = TypeVar("Model", bound=nnx.Module)

CALLS: dict[str, Callable[..., Call]] = {"softmax": softmax_call, "binary": binary_call}


def fused_step(
    model: Model,
    optimizer: nnx.Optimizer,
    head: Head,
    encode: Callable[[Model], ArrayLike | Mapping[str, ArrayLike]],
    labels: ArrayLike,
    *,
    loss: Literal["softmax", "binary"] = "softmax",
    weights: ArrayLike | None = None,
    **options: Any,
) -> Array:
    """Takes one optimizer step of the whole model, without ever holding a gradient the size of the head.

    It gives the weights that `nnx.grad` and `optimizer.update` would. Each block of classes is updated as
    soon as its gradient is made, so call it under `jit` with the model and the optimizer donated. The binary
    loss then needs one pass over the classes, and not two.

    Args:
        model: An nnx module that is or holds `head`. It is updated in place.
        optimizer: The model's optimizer, with `riemannian_adam`, `riemannian_adagrad` or `riemannian_sgd`
            and nothing chained to it. It is updated in place.
        head: Any hypdist head, except one whose points follow a learned curvature.
        encode: Maps the model to the head's input x, (..., head.in_dim). It must not use the head's
            parameters. It may instead return a dict with `x` and any of `c`, `logit_scale` and `logit_bias`,
            to learn those, and `penalty`, a number to add to the loss.
        labels: Class ids, (...) or (..., width), as for the loss.
        loss: "softmax" for `cross_entropy`, or "binary" for `binary_cross_entropy`.
        weights: A factor for each row, (...), to minimise Σ weights · losses. The default is the mean, which
            for the softmax leaves out rows with no label.
        **options: The loss's other keywords, except `sample` and `return_logsumexp`.

    Returns:
        Each row's loss before the step, (...).

    Raises:
        ValueError: If the step cannot be fused, for one of the reasons above. Use `nnx.grad` and
            `optimizer.update` then.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> head = hypdist.heads.LinearHead(2, 4, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(head, hypdist.riemannian_adam(0.1), wrt=nnx.Param)
        >>> @nnx.jit(donate_argnums=(0, 1))
        ... def step(head, optimizer, x, labels):
        ...     return hypdist.fused_step(head, optimizer, head, lambda model: x, labels)
        >>> x, labels = jnp.eye(2), jnp.array([3, 0])
        >>> first = step(head, optimizer, x, labels)
        >>> second = step(head, optimizer, x, labels)
        >>> first.shape, bool(second.mean() < first.mean())
        ((2,), True)
    """
    require_choice("loss", loss, CALLS)
    if options.get("sample") is not None:
        raise UsageError("a fused step scores all classes; update a sample's rows with touched_rows")
    if not isinstance(head, Head) or isinstance(head, MatrixHead):
        raise UsageError(
            "a fused step needs a hypdist head; for a matrix, take the gradient and call optimizer.update"
        )
    in_place = InPlace(model, optimizer, head)
    path = next(path for path, table in tables_in(model).items() if table is head)

    def objective(model: Model) -> tuple[Array, Updated]:
        traced: Any = tables_in(model)[path]
        for name, value in traced.table().items():
            getattr(traced, name).set_value(_without_gradient(f"{type(head).__name__}.{name}", value))
        encoded = encode(model)
        inputs = dict(encoded) if isinstance(encoded, Mapping) else {"x": encoded}
        penalty = inputs.pop("penalty", 0)
        call = CALLS[loss](traced, labels=labels, **inputs, **options)
        if call.x.size == 0:
            raise UsageError("a fused step needs at least one row")
        if weights is not None and jnp.shape(weights) != call.x.shape[:-1]:
            raise UsageError(f"weights must have shape {call.x.shape[:-1]}, not {jnp.shape(weights)}")
        row_weights = None if weights is None else jnp.asarray(weights)
        surrogate, updated = update_while_scoring(call, row_weights, in_place.tables, in_place.update)
        return surrogate + penalty, updated

    grads, updated = nnx.grad(objective, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True)(model)
    optimizer.update(model, grads)
    in_place.commit(updated.tables)
    return updated.losses


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _without_gradient(name: str, value: Array) -> Array:
    """Returns `value`, and raises if a gradient reaches it, as that would come too late for the update."""
    return value


def _refuse_gradient(name: str, _: None, cotangent: object) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise UsageError(
            f"encode uses {name}, and a fused step has only the loss's gradient for it; "
            "take the gradient and call optimizer.update"
        )
    return (None,)


_without_gradient.defvjp(lambda _, value: (value.value, None), _refuse_gradient, symbolic_zeros=True)
