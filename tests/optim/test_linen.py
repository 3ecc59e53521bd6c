"""Points on a manifold, through flax's bridge to Linen."""

import jax
import numpy as np
import optax
from flax import nnx

import hypdist
from hypdist.manifolds import Poincare
from tests.cases import assert_close


class Points(nnx.Module):
    def __init__(self, rngs=None):
        self.curvature = hypdist.LearnableCurvature(0.5)
        self.points = hypdist.ManifoldParam(
            np.float32([[0.5, 0.25]]), manifold=Poincare(), curvature=self.curvature
        )

    def __call__(self):
        return self.curvature() * self.points[...].sum()


def test_a_loop_that_trains_params_moves_the_points_as_nnx_does():
    rule, module = hypdist.riemannian_sgd(0.5), nnx.bridge.to_linen(Points)
    variables = module.init(jax.random.key(0))
    assert list(variables) == ["params"]

    @jax.jit
    def stepped(params):
        grads = jax.grad(lambda params: module.apply({"params": params}))(params)
        return optax.apply_updates(params, rule.update(grads, rule.init(params), params)[0])

    model = Points()
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(Points.__call__)(model)))(
        model, optimizer
    )
    assert_close(stepped(variables["params"])["points"].value, model.points[...], 1e-6)
    assert np.abs(model.points[...] - Points().points[...]).min() > 0.01


def test_nnx_still_tells_points_from_other_parameters():
    assert list(nnx.state(Points(), hypdist.ManifoldParam)) == ["points"]
    assert len({nnx.Param, hypdist.ManifoldParam}) == 2
