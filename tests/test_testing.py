import jax
import numpy as np
import pytest
from flax import nnx

import hypdist
from hypdist.testing import assert_same_gradients
from tests.cases import new_head


class Model(nnx.Module):
    def __init__(self):
        self.words, self.head = hypdist.Embedding(7, 3, rngs=nnx.Rngs(1)), new_head("distance", 3, 11)


def losses(model, ids, shift):
    labels = np.array([[0, 10], [4, -1]])
    sample = hypdist.sample_classes(jax.random.key(0), labels, 11, 3)
    return hypdist.cross_entropy(
        model.head, hypdist.lift(model.head, model.words(ids) + shift), labels, sample=sample
    )


@pytest.mark.slow
def test_a_sampled_model_is_the_same_on_other_meshes():
    assert_same_gradients(
        Model, losses, np.array([6, 0]), np.ones(3, np.float32), shapes=[(2, 3), (1, 8)], atol=1e-5
    )


def test_a_gradient_that_depends_on_the_mesh_is_caught_though_the_value_does_not():
    def scaled(model, x):
        y = model(x)
        return y + (y - jax.lax.stop_gradient(y)) * jax.sharding.get_abstract_mesh().size

    with pytest.raises(AssertionError, match=r"\['inputs'\].* on mesh 1x2"):
        assert_same_gradients(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), scaled, np.ones(2), shapes=[(1, 2)])
