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

    def keeps_moments(self) -> tuple[bool, bool]:
        return True, True

    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        mu = self.beta1 * moments[0] + (1 - self.beta1) * grad
        nu = self.beta2 * moments[1] + (1 - self.beta2) * square
        bias1, bias2 = ((1 - beta**count).astype(grad.dtype) for beta in (self.beta1, self.beta2))
        # On a manifold `nu` is one number a point, so multiplying by `scale` saves a division per coordinate.
        scale = 1 / (bias1 * (jnp.sqrt(nu / bias2) + self.eps))
        return mu * scale, (mu, nu)


@dataclasses.dataclass(frozen=True)
class RowAdagrad(Rule):
    eps: float
    by_row = True

    def keeps_moments(self) -> tuple[bool, bool]:
        return False, True

    def direction(self, grad: Array, square: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
        nu = moments[1] + square
        scale = 1 / (jnp.sqrt(nu) + self.eps)  # One number for each row.
        return grad * scale, (None, nu)


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    momentum: float

    def keeps_moments(self) -> tuple[bool, bool]:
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

    For a point x with Riemannian gradient g, the first moment m averages g and is transported along with x.
    The second moment v averages ⟨g, g⟩, and is one number for each point. With their bias corrected,

        x ← expmap(−learning_rate · (m̂ / (√v̂ + eps) − weight_decay · logmap(origin, x)), x)

    Each device updates its own rows, and the state is sharded like its parameter. A point whose c is a
    `LearnableCurvature` is rescaled with it, so that √c · x stays where the step put it.

    Args:
        learning_rate: A number or an optax schedule.
        beta1: The decay of the first moment, at least 0 and below 1.
        beta2: The decay of the second moment, at least 0 and below 1.
        eps: Added to the denominator, outside the square root.
        use_expmap: Whether to step with the exponential map. False uses the cheaper retraction.
        weight_decay: Decoupled decay toward the origin, of every leaf except a learned curvature.
        mask: Which leaves decay: a pytree of booleans like the parameters or a prefix of them, or a function
            of the parameters that returns one.
        stochastic_rounding: For bfloat16 leaves, keep the moments in bfloat16 too, and round weights and
            moments up or down at random, so that steps too small for the type still count on average.

    Returns:
        An optax transformation. Its `init` must see the `ManifoldParam`s and not bare arrays, and its
        `update` needs the parameters. The updates are differences between points, so put it last in an
        `optax.chain`.

    Raises:
        ValueError: If a beta is out of range, or `weight_decay` is negative.

    Example:
        Adam's first step has the length of the learning rate, here measured in the ball's metric.

        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> ball = hypdist.manifolds.Poincare()
        >>> model = nnx.Dict(point=hypdist.ManifoldParam(jnp.zeros(2), manifold=ball, curvature=1.0))
        >>> optimizer = nnx.Optimizer(model, hypdist.riemannian_adam(0.1), wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: model.point[...].sum())(model)
        >>> _ = optimizer.update(model, grads)
        >>> print(f"{ball.dist_0(model.point[...], c=1.0):.3f}")
        0.100
    """
    require_fraction(beta1=beta1, beta2=beta2)
    rule = Adam(beta1, beta2, eps)
    return riemannian(rule, learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)


def riemannian_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    use_expmap: bool = True,
    *,
    weight_decay: float = 0.0,
    mask: Mask = None,
    stochastic_rounding: bool = False,
) -> optax.GradientTransformation:
    """Row-wise Adagrad that keeps each `ManifoldParam` on its manifold.

    Its whole state is one number for each row, where Adam's is two for each weight. For a point x with
    Riemannian gradient g,

        v ← v + ⟨g, g⟩
        x ← expmap(−learning_rate · (g / (√v + eps) − weight_decay · logmap(origin, x)), x)

    A row of any other parameter adds the mean of its g² to its v, and takes the Euclidean step. In a head,
    a row is the weights of one class; elsewhere it is a slice along the first axis. Sharding and learned
    curvature work as in `riemannian_adam`.

    Args:
        learning_rate: A number or an optax schedule. Start from five times the one that suits Adam.
        eps: Added to the denominator, outside the square root.
        use_expmap: Whether to step with the exponential map. False uses the cheaper retraction.
        weight_decay: Decoupled decay toward the origin, of every leaf except a learned curvature.
        mask: Which leaves decay, as in `riemannian_adam`.
        stochastic_rounding: Round bfloat16 weights up or down at random, so that steps too small for the
            type still count on average.

    Returns:
        An optax transformation, to be used as `riemannian_adam`'s is.

    Raises:
        ValueError: If `weight_decay` is negative.

    Example:
        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> state = hypdist.riemannian_adagrad(0.1).init({"table": jnp.ones((100, 16))})
        >>> state.mu, state.nu["table"].shape
        (None, (100, 1))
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

    For a point x with Riemannian gradient g, and a momentum buffer m that is transported along with x,

        m ← momentum · m + g
        x ← expmap(−learning_rate · (m − weight_decay · logmap(origin, x)), x)

    Sharding and learned curvature work as in `riemannian_adam`.

    Args:
        learning_rate: A number or an optax schedule.
        momentum: The decay of m, at least 0 and below 1. At 0 no buffer is kept.
        use_expmap: Whether to step with the exponential map. False uses the cheaper retraction.
        weight_decay: Decoupled decay toward the origin, of every leaf except a learned curvature.
        mask: Which leaves decay, as in `riemannian_adam`.
        stochastic_rounding: For bfloat16 leaves, keep m in bfloat16 too, and round it and the weights up or
            down at random, so that steps too small for the type still count on average.

    Returns:
        An optax transformation, to be used as `riemannian_adam`'s is.

    Raises:
        ValueError: If `momentum` is out of range, or `weight_decay` is negative.

    Example:
        A Euclidean step of this size would leave the ball.

        >>> import hypdist
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> ball = hypdist.manifolds.Poincare()
        >>> model = nnx.Dict(point=hypdist.ManifoldParam(jnp.zeros(2), manifold=ball, curvature=1.0))
        >>> optimizer = nnx.Optimizer(model, hypdist.riemannian_sgd(4.0), wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: -model.point[0])(model)
        >>> _ = optimizer.update(model, grads)
        >>> print(f"{model.point[0]:.3f}")  # tanh 1
        0.762
    """
    require_fraction(momentum=momentum)
    return riemannian(Sgd(momentum), learning_rate, weight_decay, use_expmap, stochastic_rounding, mask)
