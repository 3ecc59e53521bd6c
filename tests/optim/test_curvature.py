import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hypdist
from hypdist import LearnableCurvature, ManifoldParam, riemannian_adam, riemannian_sgd
from hypdist.manifolds import Hyperboloid, Poincare, ProperVelocity
from tests.cases import assert_close, new_head

X, LABELS = np.array([[0.5, 0.1], [-0.3, 0.4], [0.2, -0.6]], np.float32), np.array([0, 1, 2])
WAYS = ["module", "lambda", "lambda before its module"]


class Model(nnx.Module):
    def __init__(self, way):
        if way != WAYS[2]:
            self.curvature = LearnableCurvature(1.0)
        self.head = new_head(
            "poincare", 2, 3, curvature=self.curvature if way == "module" else lambda: self.curvature()
        )
        if way == WAYS[2]:
            self.curvature = LearnableCurvature(1.0)
        self.head.set_weights(
            self.head.get_weights() | {"bias": np.array([[0.99, 0], [0, 0.5], [-0.2, 0.1]])}
        )

    def loss(self):
        return hypdist.cross_entropy(self.head, X, LABELS, self.curvature()).mean()


def stepper(loss):
    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    return step


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_point_near_the_boundary_follows_a_rising_curvature(way):
    model = Model(way)
    raise_c = stepper(lambda model: -jnp.log(model.curvature()))
    optimizer = nnx.Optimizer(model, riemannian_sgd(np.log(1.2) / 2), wrt=nnx.Param)
    for _ in range(2):
        raise_c(model, optimizer)
    assert model.curvature() == pytest.approx(1.2, rel=1e-5)
    assert np.linalg.norm(model.head.bias[0]) * 1.2**0.5 == pytest.approx(0.99, rel=1e-5)

    before = stepper(Model.loss)(model, nnx.Optimizer(model, riemannian_sgd(1e-3), wrt=nnx.Param))
    assert model.loss() < before


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.slow
def test_the_head_defaults_to_its_current_curvature_under_jit(way):
    model = Model(way)
    gradient = nnx.jit(nnx.grad(lambda model: hypdist.cross_entropy(model.head, X, LABELS).mean()))
    gradient(model)
    model.curvature.raw[...] = jnp.log(0.5)
    assert_close(gradient(model), nnx.grad(Model.loss)(model), 1e-5)


class Points(nnx.Module):
    def __init__(self, manifold):
        self.c = LearnableCurvature(0.8, param_dtype=jnp.float64)
        start = manifold.expmap_0(jnp.array([[0.0, 0.9, 0.2], [0.0, -0.4, 0.7]]), self.c())
        self.p = ManifoldParam(start, manifold=manifold, curvature=lambda: self.c())


@pytest.mark.parametrize("cls", [Poincare, Hyperboloid, ProperVelocity])
def test_the_curvature_descends_along_the_path_that_its_points_take(x64, cls):
    """With √c · x held fixed, a distance is proportional to c^−½."""
    model = Points(manifold := cls(jnp.float64))
    step = stepper(lambda model: manifold.dist(*model.p[...], model.c()))
    distance = step(model, nnx.Optimizer(model, riemannian_sgd(0.1), wrt=nnx.Param))
    assert jnp.log(model.c() / 0.8) == pytest.approx(0.1 * float(distance) / 2, rel=1e-9)
    assert manifold.is_in_manifold(model.p[...], model.c()).all()


def test_a_clone_follows_its_own_curvature(x64):
    pair = nnx.Dict(a=Points(Poincare(jnp.float64)))
    pair.b = nnx.clone(pair.a)
    start = pair.a.p[...]
    stepper(lambda pair: -jnp.log(pair.b.c()))(pair, nnx.Optimizer(pair, riemannian_sgd(1.0), wrt=nnx.Param))
    assert_close((pair.a.p[...], pair.b.p[...]), (start, start * np.exp(-0.5)), 1e-9)


def test_models_built_alike_share_a_tree_structure():
    assert jax.tree.structure(nnx.state(Model("lambda"))) == jax.tree.structure(nnx.state(Model("module")))


@pytest.mark.parametrize(
    "make", [lambda c: lambda: 2 * c(), lambda c: lambda: jnp.exp(c.raw[...]), lambda c: lambda: 1.0]
)
def test_a_callable_that_cannot_be_followed(make):
    head = new_head("poincare", 2, 3, curvature=make(LearnableCurvature()))
    with pytest.raises(ValueError, match=r"cannot follow the curvature callable of bias.*LearnableCurvature"):
        nnx.Optimizer(head, riemannian_adam(0.1), wrt=nnx.Param)
    with pytest.raises(ValueError, match="pass c= in each call"):
        head(X)


def test_a_curvature_that_another_optimizer_trains():
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: "raw" in str(path), params)

    tx = optax.multi_transform({True: optax.adam(0.1), False: riemannian_adam(0.1)}, labels)
    with pytest.raises(ValueError, match="train both with the same Riemannian optimizer"):
        nnx.Optimizer(Model("module"), tx, wrt=nnx.Param)


def test_a_concrete_c_that_disagrees_with_the_heads():
    fixed, learned = new_head("poincare", 2, 3, curvature=0.5), Model("lambda").head
    np.testing.assert_array_equal(fixed(X), fixed(X, c=0.5))
    for head in (fixed, learned):
        with pytest.raises(ValueError, match=r"c=2\.0 disagrees.*leave c out"):
            hypdist.cross_entropy(head, X, LABELS, c=2.0)
    with pytest.raises(ValueError, match="curvature is learned; leave c out"):
        nnx.jit(lambda head: head(X, c=1.0))(learned)
