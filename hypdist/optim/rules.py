"""Adam, Adagrad and SGD, as rules that turn a gradient into a direction."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from hypdist.errors import require_fraction
from hypdist.optim.leaves import Mask
from hypdist.optim.step import Moments, Rule
from hypdist.optim.transform import riemannian


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    beta1: float
    beta2: float
    eps: float

    def kept(self) -> tuple[bool, bool]:
        return True, True

    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        mu = self.beta1 * moments[0] + (1 - self.beta1) * grad
        nu = self.beta2 * moments[1] + (1 - self.beta2) * square
        bias1, bias2 = ((1 - beta**count).astype(grad.dtype) for beta in (self.beta1, self.beta2))
        return mu * (1 / (bias1 * (jnp.sqrt(nu / bias2) + self.eps))), (mu, nu)


@dataclasses.dataclass(frozen=True)
class RowAdagrad(Rule):
    eps: float
    by_row = True

    def kept(self) -> tuple[bool, bool]:
        return False, True

    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        nu = moments[1] + square
        return grad * (1 / (jnp.sqrt(nu) + self.eps)), (None, nu)


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    momentum: float

    def kept(self) -> tuple[bool, bool]:
        return self.momentum > 0, False

    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        if not self.momentum:
            return grad, moments
        mu = self.momentum * moments[0] + grad
        return mu, (mu, None)


def riemannian_adam(
    learning_rate: optax.ScalarOrSchedule,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    use_expmap: bool = True,
    *,
    weight_decay: float = 0.0,
    mask: Mask = None,
    stochastic_rounding: bool = False,
) -> optax.GradientTransformation:
    """Adam that keeps each `ManifoldParam` on its manifold, and equals `optax.adamw` on other leaves.

    For a point x with Riemannian gradient g, the first moment m averages g and is transported along with
    x; the second, v, averages ⟨g, g⟩ and is one number a point. The step is

        x ← expmap(−learning_rate · (m̂ / (√v̂ + eps) − weight_decay · logmap(origin, x)), x).

    Each device updates its own rows, and the state is sharded like its parameter. A point whose c is a
    `LearnableCurvature` is rescaled with it, so that √c · x stays where the step put it. The updates are
    differences between points: in `optax.chain`, put this last.

    Args:
        learning_rate: a number or an optax schedule.
        beta1, beta2, eps: as in Adam.
        use_expmap: False steps with the retraction instead.
        weight_decay: decoupled decay toward the origin, of every leaf but a learned curvature.
        mask: which leaves decay, as for `optax.adamw`.
        stochastic_rounding: for bfloat16 leaves, keep the moments in bfloat16 too, and round weights and
            moments up or down at random, so that steps too small for the type still count on average.
    """
    require_fraction(beta1=beta1, beta2=beta2)
    return riemannian(
        Adam(beta1, beta2, eps), learning_rate, weight_decay, use_expmap, stochastic_rounding, mask
    )


def riemannian_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    use_expmap: bool = True,
    *,
    weight_decay: float = 0.0,
    mask: Mask = None,
    stochastic_rounding: bool = False,
) -> optax.GradientTransformation:
    """Adagrad whose whole state is one number a row, where Adam's is two a parameter.

    The direction is g / (√v + eps). v sums, over all steps, ⟨g, g⟩ for a point and the mean of g² for any
    other row. A row is a head's class, or else an entry of the first axis. The rest is as in
    `riemannian_adam`.
    """
    return riemannian(RowAdagrad(eps), learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)


def riemannian_sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.0,
    use_expmap: bool = True,
    *,
    weight_decay: float = 0.0,
    mask: Mask = None,
    stochastic_rounding: bool = False,
) -> optax.GradientTransformation:
    """SGD that keeps each `ManifoldParam` on its manifold, and equals `optax.sgd` on other leaves.

    The direction is m ← momentum · m + g, transported along with its point. The rest is as in
    `riemannian_adam`.
    """
    require_fraction(momentum=momentum)
    return riemannian(Sgd(momentum), learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)
