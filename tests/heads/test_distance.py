import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hypdist
from hypdist.heads import DistanceHead
from hypdist.manifolds import Euclidean, Hyperboloid, Poincare, ProperVelocity


@pytest.mark.parametrize("model", [Poincare, Hyperboloid, ProperVelocity])
@pytest.mark.slow
def test_a_logit_is_minus_the_distance_on_each_manifold(x64, model):
    manifold = model(jnp.float64)
    options = {"curvature": 0.7, "init_scale": 0.3, "param_dtype": jnp.float64}
    head = DistanceHead(manifold, 3 + model.time_entries, 6, rngs=nnx.Rngs(0), **options)
    points = head.get_weights()["prototypes"]
    assert manifold.is_in_manifold(points, 0.7).all() and isinstance(head.prototypes, hypdist.ManifoldParam)
    x, labels = hypdist.lift(head, np.random.default_rng(0).normal(size=(4, 3))), np.arange(4)
    expected = -manifold.dist(x[:, None], points, 0.7)
    np.testing.assert_allclose(head(x), expected, rtol=1e-9)
    dense = optax.softmax_cross_entropy_with_integer_labels(expected, labels)
    np.testing.assert_allclose(hypdist.cross_entropy(head, x, labels), dense, rtol=1e-9)


def test_a_point_on_its_class_or_on_a_rival_has_finite_gradients():
    head = DistanceHead(Poincare(), 2, 2, rngs=nnx.Rngs(0))
    head.set_weights({"prototypes": (points := np.array([[0, 0], [0.9, 0]], np.float32))})
    grads = nnx.grad(lambda head: hypdist.cross_entropy(head, np.tile(points, (2, 1)), [0, 1, 1, 0]).sum())(
        head
    )
    assert np.abs(grads["prototypes"][...]).max() < 1e3
    with pytest.raises(ValueError, match="needs a hyperbolic manifold"):
        DistanceHead(Euclidean(), 2, 2, rngs=nnx.Rngs(0))
