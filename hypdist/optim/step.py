"""One step of some rows of a parameter, flat or on a manifold."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hypdist.manifolds.base import Hyperbolic
from hypdist.manifolds.poincare import Poincare
from hypdist.optim.blockwise import update_in_blocks
from hypdist.optim.rounding import stochastic_round
from hypdist.optim.span import step_in_span

Moments = tuple[Any, Any]
"""A leaf's first and second moment; None for one that the rule does not keep."""


class Rule(abc.ABC):
    """How an optimizer turns a gradient and its moments into a direction."""

    by_row: ClassVar[bool] = False
    """Whether a plain leaf's second moment is one number a row, as a point's always is."""

    @abc.abstractmethod
    def keeps_moments(self) -> tuple[bool, bool]:
        """Whether it keeps a first moment, and a second."""

    @abc.abstractmethod
    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        """Returns the direction of ascent and the new moments, at step number `count` (from 1).

        `square` is what the second moment accumulates: ⟨grad, grad⟩ in the manifold's metric for a point,
        and otherwise grad², averaged over each row if `by_row`.
        """


class Scalars(NamedTuple):
    """The traced numbers that one step depends on."""

    step: Array
    """The step's number, from 1."""
    learning_rate: Array
    c: Array
    next_c: Array
    """c after the step. It differs from `c` only where the curvature is learned."""


@dataclasses.dataclass(frozen=True)
class Step:
    """The update of one leaf's rows."""

    rule: Rule
    manifold: Hyperbolic | None
    pooled: tuple[int, ...]
    """The axes whose entries share one second moment."""
    weight_decay: float
    use_expmap: bool
    stochastic_rounding: bool = False
    learning_rate_factor: float = 1.0

    def __call__(self, x: Array, grad: Array, moments: Moments, scalars: Scalars) -> tuple[Array, Moments]:
        """Returns the update to add to x, and the new moments."""
        if self.learning_rate_factor != 1:
            scalars = scalars._replace(learning_rate=self.learning_rate_factor * scalars.learning_rate)
        step = functools.partial(self._rows, scalars=scalars)
        if self.manifold is None:  # XLA fuses a Euclidean step without large temporaries, so no blocks.
            return step(x, grad, moments)
        # In float32, a block of one array is 1 MiB on a CPU and 32 MiB on an accelerator.
        block_entries = 2**18 if jax.default_backend() == "cpu" else 2**23
        return update_in_blocks(step, x, grad, moments, block_entries)

    def _rows(self, x: Array, grad: Array, moments: Moments, scalars: Scalars) -> tuple[Array, Moments]:
        """Steps some rows, and rounds the results to the types that they are stored in."""
        if self.manifold is None:
            update, new_moments = self._flat(x, grad, moments, scalars)
        else:
            curved = functools.partial(self._curved, self.manifold, scalars=scalars)
            # `step_in_span` reduces a point to three coordinates, which saves work only if it has more. It
            # needs a metric that is the same in every direction, as the ball's is.
            if isinstance(self.manifold, Poincare) and x.shape[-1] > 3:
                curved = functools.partial(step_in_span, curved, self.manifold.dtype)
            update, new_moments = curved(x, grad, moments)

        if self.stochastic_rounding and x.dtype == jnp.bfloat16:
            # The update is not cast to bfloat16, so that the caller's x + update is exactly `rounded`.
            rounded = stochastic_round(x + update, x, scalars.step, stream=0)
            update = rounded.astype(update.dtype) - x
        else:
            update = update.astype(grad.dtype)
        # A moment is stored in bfloat16 only with `stochastic_rounding`. In any other type, this just casts.
        mu, nu = moments
        new_mu, new_nu = new_moments
        if mu is not None:
            mu = stochastic_round(new_mu, mu, scalars.step, stream=1)
        if nu is not None:
            nu = stochastic_round(new_nu, nu, scalars.step, stream=2)
        return update, (mu, nu)

    def _flat(self, x: Array, grad: Array, moments: Moments, scalars: Scalars) -> tuple[Array, Moments]:
        """The step of an ordinary parameter, computed in float32 at least."""
        grad = grad.astype(jnp.promote_types(grad.dtype, jnp.float32))
        square = jnp.mean(grad * grad, self.pooled, keepdims=True) if self.pooled else grad * grad
        moments = jax.tree.map(
            lambda moment: moment.astype(jnp.promote_types(moment.dtype, grad.dtype)), moments
        )
        direction, moments = self.rule.direction(grad, square, moments, scalars.step)
        if self.weight_decay:
            direction += self.weight_decay * x.astype(grad.dtype)
        return -scalars.learning_rate.astype(grad.dtype) * direction, moments

    def _curved(
        self, manifold: Hyperbolic, stored: Array, grad: Array, moments: Moments, scalars: Scalars
    ) -> tuple[Array, Moments]:
        """The step of points on a manifold.

        It starts from x, the projection of the `stored` points onto the manifold, but the update that it
        returns is to be added to `stored`.
        """
        learning_rate = scalars.learning_rate.astype(manifold.dtype)
        c = scalars.c.astype(manifold.dtype)
        next_c = scalars.next_c.astype(manifold.dtype)
        x = manifold.proj(stored, c)
        grad = manifold.egrad2rgrad(grad, x, c)
        square = manifold.tangent_inner(grad, grad, x, c)[..., None]
        direction, (mu, nu) = self.rule.direction(grad, square, moments, scalars.step)
        if self.weight_decay:
            direction -= self.weight_decay * manifold.logmap(manifold.origin_like(x, c), x, c)
        move = manifold.expmap if self.use_expmap else manifold.retraction
        moved = move(-learning_rate * direction, x, c)
        # If a learned c changes, this carries the points to the new manifold, with √c · x unchanged.
        rescale = jnp.sqrt(c / next_c)
        if mu is not None:
            mu = rescale * manifold.ptransp(mu, x, moved, c)
        return manifold.proj(rescale * moved, next_c) - stored, (mu, nu)
