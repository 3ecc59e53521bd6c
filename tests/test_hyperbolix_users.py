import jax
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.heads import HypRegressionPoincare, HypRegressionPoincarePP
from hypdist.manifolds import Poincare
from hypdist.testing import assert_same_on_meshes

X, LABELS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32) / 4, np.arange(8)


@pytest.fixture
def hyperbolix():
    return pytest.importorskip("hyperbolix")


def test_its_arguments_work_or_name_ours():
    ball = Poincare(c=0.5)
    assert ball.dist(X[0], X[1], ball.c, version_idx=ball.VERSION_MOBIUS) == Poincare().dist(X[0], X[1], 0.5)
    assert hypdist.LearnableCurvature(2.0, parameterization="log", c_min=None)() == pytest.approx(2)
    with pytest.raises(TypeError, match=r"hypdist's is LearnableCurvature\(init_c\)"):
        hypdist.LearnableCurvature(parameterization="softplus")
    with pytest.raises(ValueError, match="pass c= to each call"):
        HypRegressionPoincarePP(ball, 4, 9, rngs=nnx.Rngs(0))(X)


def pushed_outward(parameter, rule):
    model = nnx.Dict(points=parameter)
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    step = nnx.jit(
        lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: -m["points"][...].sum())(model))
    )
    for _ in range(8):
        step(model, optimizer)
    return np.asarray(model["points"][...])


@pytest.mark.slow
def test_points_take_the_same_steps_under_either_librarys_optimizer(hyperbolix):
    found = [
        pushed_outward(
            owner.optim.ManifoldParam(jax.numpy.array(X), manifold=owner.manifolds.Poincare(), curvature=0.5),
            mover.optim.riemannian_sgd(0.5),
        )
        for owner in (hypdist, hyperbolix)
        for mover in (hypdist, hyperbolix)
    ]
    assert 1 < np.linalg.norm(found[0], axis=1).max() < 0.5**-0.5
    np.testing.assert_allclose(found, [found[0]] * 4, atol=1e-4)


@pytest.mark.slow
def test_what_an_optimizer_cannot_follow_is_an_error(hyperbolix):
    ours = hypdist.ManifoldParam(
        jax.numpy.array(X), manifold=Poincare(), curvature=hypdist.LearnableCurvature()
    )
    with pytest.raises(ValueError, match="only hypdist's optimizers can follow"):
        pushed_outward(ours, hyperbolix.optim.riemannian_adam(0.1))
    for manifold, curvature, message in [
        (hyperbolix.manifolds.Klein(), 1.0, "hypdist has no Klein manifold"),
        (
            hyperbolix.manifolds.Poincare(),
            hyperbolix.LearnableCurvature().__call__,
            "hypdist.LearnableCurvature",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            pushed_outward(
                hyperbolix.optim.ManifoldParam(jax.numpy.array(X), manifold=manifold, curvature=curvature),
                hypdist.riemannian_adam(0.1),
            )


@pytest.mark.slow
@pytest.mark.parametrize("library", ["hypdist", "hyperbolix"])
@pytest.mark.sweep_beyond(1)
def test_a_whole_hyperbolix_network_trains_with_our_head_on_a_mesh(hyperbolix, library):
    class Network(nnx.Module):
        def __init__(self, rngs):
            ball = hyperbolix.manifolds.Poincare()
            self.first = hyperbolix.nn_layers.HypLinearPoincare(ball, 4, 6, rngs=rngs)
            self.second = hyperbolix.nn_layers.HypLinearPoincarePP(ball, 6, 5, rngs=rngs)
            self.head = HypRegressionPoincare(ball, 5, 11, rngs=rngs)

        def loss(self):
            return hypdist.cross_entropy(self.head, self.second(self.first(X, 1.0), 1.0), LABELS, 1.0).mean()

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(Network.loss)(model)
        optimizer.update(model, grads)
        return loss

    def train():
        model, rule = (
            Network(nnx.Rngs(0)),
            (hypdist if library == "hypdist" else hyperbolix).optim.riemannian_adam(0.03),
        )
        optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
        losses = np.array([step(model, optimizer) for _ in range(30)])
        assert losses[-1] < losses[0] / 2
        assert all(np.linalg.norm(layer.bias[...], axis=-1).max() < 1 for layer in (model.first, model.head))
        return losses[:5]

    assert_same_on_meshes(train, [(2, 2)])
