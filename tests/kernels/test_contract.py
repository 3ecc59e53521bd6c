"""What every backend must do, with XLA's optimisations on. The Pallas kernels run in interpret mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hypdist
from tests.cases import Case, assert_close, each, linear_head_with_logits, on_mesh, swept

pytestmark = pytest.mark.usefixtures("optimized")

TILES = {"xla": (16, 16), "pallas-tpu": (128, 128), "pallas-gpu": (64, 64), "pallas-hopper": (128, 64)}
GPU = ("pallas-gpu", "pallas-hopper")


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name in GPU)) for name in TILES])
def backend(request):
    if request.param in GPU:
        request.getfixturevalue("gpu_interpreter")
    return {"implementation": request.param, "tile": TILES[request.param]}


def ragged(backend):
    """Sizes that take several tiles each way, and fill none exactly."""
    rows, classes = backend["tile"]
    return {"batch": rows + 5, "classes": 2 * classes + 5}


@functools.cache
def shared_case(name, dtype):
    distance = 5 if dtype == jnp.float64 else 3
    case = Case(name, dtype=dtype, tangent=False, distance=distance, **ragged({"tile": (128, 128)}))
    return case, case.dense(0.1)


@pytest.mark.parametrize("name", swept(each("hyperboloid-busemann")))
@pytest.mark.sweep_beyond(6)
def test_losses_and_gradients_equal_the_definition(backend, name):
    wide = backend["implementation"] not in GPU  # Those compute in float32.
    with jax.enable_x64(wide):
        case, expected = shared_case(name, jnp.float64 if wide else jnp.float32)
        assert_close(case.streamed(label_smoothing=0.1, **backend), expected, 1e-9 if wide else 1e-4)


@pytest.mark.parametrize(
    "name, clamp", [("poincare", 0.2), pytest.param("hyperboloid-busemann", None, marks=pytest.mark.sweep)]
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_float32_under_shard_map(backend, name, clamp):
    sizes = ragged(backend)
    with on_mesh((2, 3)):
        case = Case(
            name, clamp=clamp, distance=4, batch=2 * sizes["batch"] - 1, classes=3 * sizes["classes"] - 2
        )
        assert_close(case.streamed(**backend), case.dense(), 1e-4)


@pytest.mark.parametrize(
    "name, dim, smoothing, softcap",
    [("hyperboloid-busemann", 5, 0.1, 1.5), ("linear", 130, 0, 0.5), ("pv", 5, 0, 1e4)],
)
@pytest.mark.slow
@pytest.mark.sweep
def test_a_soft_cap(backend, name, dim, smoothing, softcap):
    case = Case(name, dim=dim, batch=9, classes=backend["tile"][1] + 5)
    found = case.streamed(label_smoothing=smoothing, softcap=softcap, **backend)
    assert_close(found, case.dense(smoothing, softcap), 2e-5)


@pytest.mark.slow
def test_a_soft_cap_comes_after_a_margin_and_before_a_samples_weights(backend):
    rng, labels = np.random.default_rng(0), np.array([3, 199, 64])
    table, x = (rng.normal(size=shape).astype(np.float32) for shape in [(200, 4), (3, 4)])
    ids = np.union1d(labels, np.arange(0, 200, 9))
    log_weights = rng.uniform(0, 4, len(ids)).astype(np.float32)

    def streamed(table, x):
        options = {"softcap": 2.0, "margin": 0.3, "margin_kind": "additive"} | backend
        return hypdist.cross_entropy(
            table, x, labels, sample=hypdist.Sample(ids, log_weights), **options
        ).sum()

    def dense(table, x):
        is_label = ids == labels[:, None]
        logits = 2 * jnp.tanh((x @ table[ids].T - 0.3 * is_label) / 2) + log_weights
        return -jnp.sum(is_label * jax.nn.log_softmax(logits))

    assert_close(*(jax.jit(jax.value_and_grad(loss, (0, 1)))(table, x) for loss in (streamed, dense)), 2e-5)


@pytest.mark.parametrize("name", ["poincare-pp", "poincare-busemann"])
@pytest.mark.slow
@pytest.mark.sweep_beyond(4)
def test_bfloat16_products(backend, name):
    case = Case(name, dim=24, **ragged(backend))
    found, expected = case.streamed(precision="bfloat16", **backend), case.dense()
    assert found["losses"].dtype == jnp.float32
    assert_close(found, expected, 2e-2)
    assert np.abs(found["losses"] - expected["losses"]).max() > 1e-5


@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_split_products_are_far_closer_to_float32(backend):
    case = Case("poincare-busemann", dim=24, **ragged(backend))
    assert_close(case.streamed(precision="bfloat16x3", **backend), case.dense(), 1e-4)


@pytest.mark.parametrize("batch, classes, dim", [(1, 1, 2), (3, 2, 130)])
@pytest.mark.slow
@pytest.mark.sweep_beyond(4)
def test_odd_shapes_with_the_default_tile(backend, batch, classes, dim):
    case = Case("pv", batch=batch, classes=classes, dim=dim)
    assert_close(case.streamed(implementation=backend["implementation"]), case.dense(), 1e-4)


def test_a_shard_of_nothing_but_padding(backend):
    with on_mesh((1, 4)):
        head = linear_head_with_logits([-300.0] * 3)
        loss = jax.value_and_grad(
            lambda head: hypdist.cross_entropy(head, np.zeros((1, 1)), [2], **backend).sum()
        )
        value, grads = jax.jit(loss)(head)
    assert value == pytest.approx(np.log(3))
    np.testing.assert_allclose(grads.bias[...], [1 / 3, 1 / 3, -2 / 3, 0], rtol=1e-5)


@pytest.mark.slow
def test_padding_rows_do_not_overflow_on_a_large_offset(backend):
    head, rows = linear_head_with_logits([500.0, 500.0]), backend["tile"][0] + 1
    grads = jax.grad(lambda h: hypdist.cross_entropy(h, np.zeros((rows, 1)), [0] * rows, **backend).mean())(
        head
    )
    np.testing.assert_allclose(grads.bias[...], [-0.5, 0.5], rtol=1e-5)
