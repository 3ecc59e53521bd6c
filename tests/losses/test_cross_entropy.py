import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hypdist
from tests.cases import (
    ALL,
    HYPERBOLIC,
    Case,
    assert_close,
    each,
    linear_head_with_logits,
    new_head,
    on_mesh,
    swept,
)

ZERO = np.zeros((1, 1), np.float32)


def loss_and_bias_gradient(logits, label, **options):
    loss = jax.value_and_grad(lambda head: hypdist.cross_entropy(head, ZERO, [label], **options).sum())
    value, grads = jax.jit(loss)(linear_head_with_logits(logits))
    return value, np.asarray(grads.bias[...])


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (1, 8), (2, 4), (2, 3)])
@pytest.mark.sweep_beyond(2)
def test_every_mesh_gives_the_dense_result(x64, shape, kind):
    with on_mesh(shape, ("rows", "columns"), kind):
        case = Case("poincare", dtype=jnp.float64, options={"class_axis": "columns"})
        assert_close(case.streamed(label_smoothing=0.1, tile=(2, 4)), case.dense(0.1), 1e-9)


@pytest.mark.parametrize("name", swept(ALL))
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_every_head_sharded_in_float32(name):
    with on_mesh((2, 4)):
        case = Case(name, batch=23)
        assert_close(case.streamed(), case.dense(), 1e-4)
    for key, dim in case.head.class_dims.items():
        gradient = getattr(case.padded_gradient, key)[...]
        assert gradient.sharding.spec[dim] == "model"
        assert not np.asarray(gradient).take([37, 38, 39], dim).any()


@pytest.mark.parametrize(
    "class_axis, batch_axes",
    [(("model", "data"), None), (None, None), ("model", ()), ("model", ("data", "model"))],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_other_roles_for_the_axes(class_axis, batch_axes):
    with on_mesh((2, 4)):
        case = Case("hyperboloid-busemann", options={"class_axis": class_axis})
        assert_close(case.streamed(batch_axes=batch_axes), case.dense(), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_a_sharded_head_works_after_its_mesh_is_unset(kind):
    with on_mesh((2, 4), kind=kind):
        case = Case("pv")
    losses = hypdist.cross_entropy(case.head, case.x, case.labels, case.c, logit_scale=1.3)
    assert_close(losses, case.dense()["losses"], 1e-5)


@pytest.mark.slow
def test_inside_the_callers_own_shard_map():
    case = Case("pv", batch=8, options={"class_axis": None})
    head = jax.device_get(case.head)

    def loss(head, x, labels, weights):
        losses = hypdist.cross_entropy(head, x, labels, case.c, logit_scale=1.3)
        return jax.lax.psum(losses @ weights, "data")

    with on_mesh((4,), ("data",), AxisType.Auto):
        mapped = jax.shard_map(loss, in_specs=(P(), P("data"), P("data"), P("data")), out_specs=P())
        grads = jax.jit(jax.grad(mapped))(head, case.x, case.labels, case.row_weights)
    assert_close(grads.kernel[...], case.dense()["weights"]["kernel"], 1e-4)


@pytest.mark.parametrize("classes, logit", [(10, 0.0), (10, -50.0), (3, -50.0)])
def test_padding_is_no_class(classes, logit):
    with on_mesh((1, 4)):
        loss, gradient = loss_and_bias_gradient([logit] * classes, 1)
    assert loss == pytest.approx(np.log(classes))
    np.testing.assert_allclose(gradient[:classes], 1 / classes - np.eye(classes)[1], rtol=1e-5)
    assert len(gradient) > classes and not gradient[classes:].any()


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.slow
def test_label_smoothing_with_a_far_logit(shards):
    logits = np.array([0.5, 0, -200, 1, -1], np.float32)
    target = optax.smooth_labels(np.eye(5)[3], 0.1)
    expected = jax.value_and_grad(optax.softmax_cross_entropy)(logits, target)
    with on_mesh((1, shards)):
        loss, gradient = loss_and_bias_gradient(logits, 3, label_smoothing=0.1)
    assert_close((loss, gradient[:5]), expected, 1e-6)


@pytest.mark.slow
def test_ignored_rows_count_for_nothing_whatever_they_hold():
    with on_mesh((2, 4)):
        case = Case("hyperboloid-busemann", batch=16, tangent=False)
        case.labels = np.array([3] + [-1] * 7 + [5] * 7 + [-1])
        case.row_weights = np.full(16, 1 / 8, np.float32)
        expected = case.dense()
        case.x = np.where(case.labels[:, None] < 0, np.nan, case.x)
        assert_close(case.streamed(), expected, 1e-4)
        case.labels = np.full(16, -1)
        assert not any(
            np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(case.streamed(label_smoothing=0.1))
        )


def test_labels_at_the_edges_of_shards_with_weighted_losses():
    with on_mesh((1, 4)):
        case = Case("poincare-pp", classes=10, batch=8)
        case.labels = np.array([0, 2, 3, 5, 6, 8, 9, -1])
        case.row_weights = np.array([0, 1, 2, 0.5] * 2, np.float32)
        assert_close(case.streamed(), case.dense(), 1e-4)


@pytest.mark.parametrize("label", [10, 11, -2, 2**32 + 1])
def test_a_label_out_of_range(x64, label):
    with on_mesh((1, 4)):
        head, x, labels = (
            linear_head_with_logits([0.0] * 10),
            np.zeros((2, 1), np.float32),
            np.array([1, label]),
        )
        with pytest.raises(ValueError, match=f"label {label} is not a class"):
            hypdist.cross_entropy(head, x, labels)
        losses = np.asarray(jax.jit(hypdist.cross_entropy)(head, x, labels))
    assert losses[0] == pytest.approx(np.log(10)) and np.isnan(losses[1])


@pytest.mark.parametrize(
    "labels, options, message",
    [
        ([0.0], {}, "integer class ids"),
        ([0, 1], {}, r"shape \(1,\)"),
        ([0], {"label_smoothing": 1.5}, "label_smoothing"),
        ([0], {"precision": "int8"}, "precision must be"),
        ([0], {"logit_scale": np.ones(2)}, "logit_scale must be one number"),
        ([0], {"c": -1.0}, "c must be a positive"),
    ],
)
def test_bad_arguments(labels, options, message):
    with pytest.raises(ValueError, match=message):
        hypdist.cross_entropy(linear_head_with_logits([0.0, 0.0]), ZERO, labels, **options)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_any_leading_shape(leading):
    head = linear_head_with_logits([0.0] * 300)
    losses = hypdist.cross_entropy(head, np.zeros((*leading, 1)), np.full(leading, 255, np.uint8))
    np.testing.assert_allclose(losses, np.full(leading, np.log(300), np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize("tiles", [1, 256])
@pytest.mark.slow
def test_bfloat16_features_lose_nothing_with_more_tiles(tiles):
    case = Case("hyperboloid", classes=4096)
    case.x = case.x.astype(jnp.bfloat16)

    def loss(x):
        losses = hypdist.cross_entropy(
            case.head, x, case.labels, case.c, logit_scale=1.3, tile=(7, 4096 // tiles)
        )
        return losses @ case.row_weights, losses

    (gradient, losses), expected = jax.grad(loss, has_aux=True)(case.x), case.dense()
    assert_close(losses, expected["losses"], 2e-6)
    assert_close(gradient, expected["x"], 2**-8)

    equal = linear_head_with_logits(np.zeros(100_000))
    value = hypdist.cross_entropy(equal, ZERO.astype(jnp.bfloat16), [7], tile=(1, 100_000 // tiles))
    assert value[0] == pytest.approx(11.5129, abs=5e-5)


@pytest.mark.parametrize("miss", [1e-3, 1e-9])
def test_a_confident_target_keeps_its_gradient(miss):
    logits = np.log([miss / 9] * 9 + [1 - miss]) + 30
    with on_mesh((1, 4)):
        loss, gradient = loss_and_bias_gradient(logits, 9)
    assert loss == pytest.approx(-np.log1p(-miss), rel=1e-4)
    assert gradient[9] == pytest.approx(-miss, rel=1e-4)


@pytest.mark.slow
def test_class_ids_beyond_float32():
    label, logits = 2**24 + 1, np.zeros(2**24 + 3, np.float32)
    logits[label] = 20
    head = linear_head_with_logits(logits)
    losses = hypdist.cross_entropy(head, np.zeros((2, 1)), [label, label - 1])
    np.testing.assert_allclose(losses, np.log(np.exp(20) + 2**24 + 2) - np.array([20, 0]), rtol=1e-4)
    assert hypdist.top_k(head, ZERO, 1)[1] == label


@pytest.mark.parametrize("tangent", [True, False])
@pytest.mark.parametrize("name", each("hyperboloid", "hyperboloid-busemann"))
@pytest.mark.slow
@pytest.mark.sweep_beyond(10)
def test_extreme_inputs_stay_finite(name, tangent):
    case = Case(name, tangent=tangent)
    kernel = case.weights["prototypes"][:, 1:] if name == "distance" else case.weights["kernel"]
    kernel = kernel.T if name == "fgg" else kernel
    kernel[0] = 0
    case.head.set_weights(case.weights)
    directions = np.array([kernel[1], kernel[1], kernel[1], -kernel[1], np.eye(5)[0]]) / np.linalg.norm(
        kernel[1]
    )
    h = np.concatenate([size * directions for size in (0, 1e-20, 10, 20, 100, 1e4)]).astype(np.float32)
    labels = np.tile([1, 2, 0, 1, 0], 6)

    def loss(head, h, c):
        return hypdist.cross_entropy(head, hypdist.lift(head, h, c=c, max_norm=None), labels, c).sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    for c in (0.01, 1.0, 10.0):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step(case.head, h, c))), c


@pytest.mark.parametrize("precision", ["highest", "bfloat16"])
def test_a_busemann_target_is_exact_when_a_far_point_lines_up_with_it(precision):
    head = new_head("poincare-busemann", 2, 2)
    head.set_weights(
        {"kernel": np.array([[0.6, 0.8], [-0.6, -0.8]]), "log_scale": np.zeros(2), "bias": [-24.0, 0]}
    )
    loss = hypdist.cross_entropy(head, np.array([6 * 0.6, 6 * 0.8]), 0, precision=precision)
    assert loss == pytest.approx(np.log(2), abs=2e-3)  # At ρ = 12 both logits are −12.


@pytest.mark.parametrize("name", [name for name in HYPERBOLIC if name != "fgg"])
@pytest.mark.slow
@pytest.mark.sweep_beyond(3)
def test_the_origin_has_a_gradient(name):
    case = Case(name, distance=1e-7)
    expected = case.dense()["x"]
    case.x = 0 * case.x
    assert_close(case.streamed()["x"], expected, 1e-4)


def test_a_nan_in_any_class_shows_in_the_loss():
    case = Case("hyperboloid-busemann")
    case.weights["kernel"][20] = np.nan
    case.head.set_weights(case.weights)
    assert np.isnan(hypdist.cross_entropy(case.head, case.x[0], 0))
