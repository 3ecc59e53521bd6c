"""Calls to the library that have no right result but an error, or that once had a wrong one."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import nnx

import hypdist
from hypdist.heads import DistanceHead, FGGLorentzMLR
from hypdist.manifolds import Poincare


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("ignored, ids", [(0, [[2, -1], [3, -1]]), (-100, [[0, 2], [3, -1]])])
def test_ignore_index_names_a_class_of_a_label_matrix(form, ignored, ids):
    head, x = np.eye(4, dtype=np.float32), np.arange(8, dtype=np.float32).reshape(2, 4)
    found = hypdist.cross_entropy(head, x, form([[1, 0, 1, 0], [0, 0, 0, 1]]), ignore_index=ignored)
    np.testing.assert_allclose(found, hypdist.cross_entropy(head, x, np.array(ids)), rtol=1e-6)


@pytest.mark.parametrize("c", [1e-6, 1e-5, 1e-3, 1.0])
def test_a_projected_point_is_inside_a_ball_of_any_size(c):
    point = Poincare().proj(jnp.array([1e5, 0]), c)
    assert c * float(point[0]) ** 2 < 1 - 1e-6


def test_a_manifolds_own_c_is_never_ignored():
    with pytest.raises(ValueError, match=r"build the head with curvature=0\.5"):
        DistanceHead(Poincare(c=0.5), 2, 3, rngs=nnx.Rngs(0))(jnp.zeros((1, 2)))


def test_lookup_reads_a_parameter_whose_classes_are_its_columns():
    head = FGGLorentzMLR(4, 3, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(head.lookup("kernel", [2, 0]), head.get_weights()["kernel"].T[[2, 0]])
    with pytest.raises(ValueError, match=r"a vector for each class, \['kernel'\], not 'bias'"):
        head.lookup("bias", [0])


def test_stochastic_rounding_needs_the_parameters():
    rule, params = hypdist.riemannian_adam(0.1, stochastic_rounding=True), jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match="needs the parameters"):
        rule.update(params, rule.init(params))


def test_a_table_is_whole_again_if_touched_rows_fails():
    model = nnx.List([hypdist.Embedding(9, 2, rngs=nnx.Rngs(0)) for _ in range(2)])
    optimizer, before = (
        nnx.Optimizer(model, hypdist.riemannian_adam(0.1), wrt=nnx.Param),
        model[0].get_weights(),
    )
    with pytest.raises(TypeError), hypdist.touched_rows(model, optimizer, {model[0]: [1], model[1]: "ids"}):
        pass
    np.testing.assert_equal(model[0].get_weights(), before)
