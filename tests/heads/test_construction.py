import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from hypdist import heads
from hypdist.manifolds import Hyperboloid, Poincare
from tests.cases import ALL, Case, assert_close, new_head, on_mesh

K, D = 2001, 8


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("poincare", {}, {"kernel": ((K, D), 1), "bias": ((K, D), 0.01)}),
        ("poincare-pp", {}, {"kernel": ((K, D), (2 * D * K) ** -0.5), "bias": ((K, 1), 0.01)}),
        ("hyperboloid", {}, {"kernel": ((K, D), (2 * D * K) ** -0.5), "bias": ((K, 1), 0.01)}),
        ("pv", {}, {"kernel": ((K, D), 0.01), "bias": ((K, 1), 0.001 / 3**0.5)}),
        ("fgg", {}, {"kernel": ((D, K), (5 / (D + 1)) ** 0.5), "bias": ((K,), 0.5)}),
        ("fgg", {"reset_params": "default"}, {"kernel": ((D, K), (3 * (D + 1)) ** -0.5)}),
        ("poincare-busemann", {}, {"kernel": ((K, D), D**-0.5), "bias": ((K,), 0)}),
    ],
)
def test_initial_shapes_and_spreads(name, options, expected):
    weights = new_head(name, D, K, **options).get_weights()
    for key, (shape, root_mean_square) in expected.items():
        assert weights[key].shape == shape
        assert np.sqrt(np.mean(weights[key] ** 2)) == pytest.approx(root_mean_square, rel=0.05)
    if "log_scale" in weights:
        np.testing.assert_allclose(
            np.exp(weights["log_scale"]), np.linalg.norm(weights["kernel"], axis=1), 1e-5
        )


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_a_sharded_head_equals_an_unsharded_one(name, kind):
    plain = new_head(name, 4, 13)
    x = np.asarray(hypdist.lift(plain, np.random.default_rng(0).normal(size=(2, 3, 4))))
    logits = np.asarray(plain(x))
    with on_mesh((2, 2, 2), ("a", "b", "c"), kind):
        head = new_head(name, 4, 13, class_axis=("a", "c"))
        for key, dim in head.class_dims.items():
            param = getattr(head, key)
            assert param.out_sharding[dim] == ("a", "c")
            assert param[...].addressable_shards[0].data.shape[dim] == 4
            assert not np.asarray(param[...]).take([13, 14, 15], dim).any()
        assert_close(head(x), logits, 1e-5)
    assert_close(head.get_weights(), plain.get_weights(), 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("name", ["poincare", "fgg"])
def test_no_device_builds_the_whole_table(name, kind):
    with on_mesh((1, 8), kind=kind):
        compiled = jax.jit(lambda: nnx.state(new_head(name, 64, 1_000_003))).lower().compile()
    assert "[1000008,64]" not in compiled.as_text() and "[64,1000008]" not in compiled.as_text()
    assert "[125001,64]" in compiled.as_text()


def test_weights_move_between_meshes():
    with on_mesh((1, 8)):
        case = Case("fgg")
    with on_mesh((2, 3)):
        head = new_head("fgg", case.dim, case.classes)
    head.set_weights(case.head.get_weights())
    assert head.kernel[...].addressable_shards[0].data.shape == (5, 13)
    np.testing.assert_equal(head.get_weights(), case.weights)
    with pytest.raises(ValueError, match=r"needs weights of shapes.*\(5, 37\)"):
        head.set_weights({"bias": 0 * case.weights["bias"], "kernel": case.weights["kernel"].T})
    np.testing.assert_equal(head.get_weights(), case.weights)


@pytest.mark.parametrize("name", ["poincare", "hyperboloid-busemann", "fgg"])
@pytest.mark.slow
def test_storage_and_compute_types_are_separate(name):
    head = new_head(name, 4, 9, param_dtype=jnp.bfloat16)
    x = hypdist.lift(head, jnp.ones((2, 4), jnp.bfloat16))
    loss, grads = nnx.value_and_grad(lambda head: hypdist.cross_entropy(head, x, np.array([0, 8])).sum())(
        head
    )
    assert head.kernel.dtype == grads["kernel"].dtype == jnp.bfloat16
    assert head(x).dtype == loss.dtype == jnp.float32


RNGS = {"rngs": nnx.Rngs(0)}


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda: heads.HypRegressionPoincarePP(Hyperboloid(), 4, 3, **RNGS),
            r"needs hypdist.manifolds.Poincare",
        ),
        (
            lambda: heads.HypRegressionPoincarePP(Poincare(), 4, 3, input_space="ball", **RNGS),
            "input_space must be",
        ),
        (lambda: heads.HypRegressionPoincarePP(Poincare(), 4, 0, **RNGS), "class count"),
        (
            lambda: heads.HypRegressionPoincarePP(Poincare(), 4, 3, clamping_factor=0, **RNGS),
            "clamping_factor",
        ),
        (
            lambda: heads.HypRegressionPoincare(Poincare(), 4, 3, curvature=-1.0, **RNGS),
            "c must be a positive",
        ),
        (lambda: heads.HypRegressionHyperboloid(Hyperboloid(), 1, 3, **RNGS), "in_dim must be at least 2"),
        (lambda: heads.FGGLorentzMLR(4, 3, reset_params="eye", **RNGS), "reset_params must be"),
        (lambda: Poincare(jnp.bfloat16), "float32 or float64"),
        (lambda: new_head("hyperboloid", 4, 3)(np.ones((2, 4))), r"\(\.\.\., 5\), not \(2, 4\)"),
        (lambda: new_head("pv", 4, 3)(np.ones((2, 4)), c=0), "c must be a positive"),
        (
            lambda: hypdist.lift(new_head("hyperboloid", 4, 3), np.ones((2, 5))),
            r"\(\.\.\., 4\), not \(2, 5\)",
        ),
        (lambda: hypdist.make_mesh(4, 4), "needs 16 devices and this machine has 8"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_head_that_does_not_fit_the_mesh():
    head = new_head("pv", 4, 10)
    with on_mesh((2, 4)), pytest.raises(ValueError, match="do not split over 4 shards"):
        head(np.ones((2, 4)))
    with (
        on_mesh((2, 4), ("fsdp", "tensor")),
        pytest.raises(ValueError, match=r"class_axis='model'.*'tensor'"),
    ):
        new_head("pv", 4, 10)


def test_nn_layers_is_heads():
    assert all(getattr(hypdist.nn_layers, name) is getattr(heads, name) for name in heads.__all__)
