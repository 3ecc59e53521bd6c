"""The fused step, against taking the gradient and then updating."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from hypdist.sharding.table import unpadded
from tests.cases import ALL, assert_close, each, new_head, on_mesh, swept
from tools.compiled import temporary_bytes

FEATURES = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
LABELS = np.array([[36, 2], [-1, -1], [0, -1], [21, 21], [30, 31], [17, -1], [36, -1]])
LOSSES = {"softmax": hypdist.cross_entropy, "binary": hypdist.binary_cross_entropy}


class Model(nnx.Module):
    def __init__(self, name, classes=37, dim=5, **options):
        self.body = nnx.Sequential(nnx.Linear(3, dim, rngs=nnx.Rngs(1)), nnx.Dropout(0.2, rngs=nnx.Rngs(2)))
        self.curvature = hypdist.LearnableCurvature(0.7)
        self.scale = nnx.Param(jnp.float32(1.3))
        self.head = new_head(name, dim, classes, c=0.7, **options)

    def __call__(self):
        c = 0.7 if hasattr(self.head, "curvature") else self.curvature()
        x = hypdist.lift(self.head, self.body(FEATURES), c=c)
        return {"x": x, "c": c, "logit_scale": self.scale[...], "penalty": self.scale[...] ** 2}


def trained(fused, name, rule, loss="softmax", weights=None, **options):
    """The losses, weights and moments after two steps."""

    @nnx.jit
    def step(model, optimizer):
        if fused:
            return hypdist.fused_step(
                model, optimizer, model.head, Model.__call__, LABELS, loss=loss, weights=weights, **options
            )

        def total(model):
            inputs = model()
            penalty = inputs.pop("penalty")
            losses = LOSSES[loss](model.head, labels=LABELS, **inputs, **options)
            mean = 1 / (6 if loss == "softmax" else 7)
            return jnp.sum(losses * (mean if weights is None else weights)) + penalty, losses

        grads, losses = nnx.grad(total, has_aux=True)(model)
        optimizer.update(model, grads)
        return losses

    model = Model(name)
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    found = {"losses": [np.asarray(step(model, optimizer)) for _ in range(2)]}
    state = optimizer.opt_state
    for kind, tree in {"weights": nnx.state(model, nnx.Param), "mu": state.mu, "nu": state.nu}.items():
        if tree:
            named = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(tree)}
            whole = kind != "nu" or name not in ("fgg", "poincare", "distance")
            found[kind] = unpadded(model, named) if whole else jax.device_get(named)
    return found | {"steps": np.array([optimizer.step[...], state.step[...]])}


def assert_same_steps(*args, **options):
    assert_close(trained(True, *args, **options), trained(False, *args, **options), 1e-4)


@pytest.mark.parametrize("name", swept(each("poincare")))
def test_every_head_gets_the_weights_of_the_two_stage_step(name):
    rule = hypdist.riemannian_adam(optax.linear_schedule(0.05, 0, 4), eps=1e-3, weight_decay=0.1)
    assert_same_steps(name, rule, tile=(4, 16), label_smoothing=0.1)  # The last block overlaps another.


@pytest.mark.parametrize(
    "shape, kind, name, rule, options",
    [
        ((2, 3), AxisType.Explicit, "hyperboloid-busemann", hypdist.riemannian_sgd(0.1), {}),
        ((2, 2), AxisType.Auto, "fgg", hypdist.riemannian_adagrad(0.1, 1e-3), {"loss": "binary"}),
        ((1, 4), AxisType.Explicit, "distance", hypdist.riemannian_sgd(0.1, 0.9), {"tile": (4, 8)}),
        ((4, 1), AxisType.Auto, "pv", hypdist.riemannian_sgd(0.1), {"weights": np.arange(7.0)}),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_on_meshes(shape, kind, name, rule, options):
    with on_mesh(shape, kind=kind):
        assert_same_steps(name, rule, **options)


@pytest.mark.parametrize(
    "shape, name, options",
    [
        ((2, 2), "linear", {"implementation": "pallas-gpu"}),
        (None, "pv", {"implementation": "pallas-hopper", "loss": "binary"}),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_the_gpu_kernels_take_the_steps_that_xla_does(gpu_interpreter, shape, name, options):
    rule = hypdist.riemannian_sgd(0.1)
    with on_mesh(shape):
        expected = trained(False, name, rule, **options | {"implementation": "xla"})
        assert_close(trained(True, name, rule, **options), expected, 1e-4)


def compiled_step(name, classes, **options):
    def build():
        model = Model(name, classes, 64)
        return model, nnx.Optimizer(model, hypdist.riemannian_adam(0.1), wrt=nnx.Param)

    graph, shapes = nnx.split(nnx.eval_shape(build))

    def step(state):
        model, optimizer = both = nnx.merge(graph, state)
        losses = hypdist.fused_step(model, optimizer, model.head, Model.__call__, LABELS, **options)
        return nnx.state(both), losses

    return jax.jit(step, donate_argnums=0).lower(shapes).compile()


@pytest.mark.parametrize("name", swept(each("hyperboloid-busemann")))
def test_nothing_is_the_size_of_the_table(name):
    loss = [*LOSSES][ALL.index(name) % 2]  # The heads take turns with the two.
    assert temporary_bytes(compiled_step(name, 2**22, loss=loss)) < 0.05 * 2**22 * 64 * 4


@pytest.mark.slow
def test_the_binary_loss_makes_each_tile_once():
    def products(loss):
        text = compiled_step("pv", 100_000, loss=loss, tile=(7, 1000)).as_text()
        return sum(" = f32[7,1000]" in line and " dot(" in line for line in text.splitlines())

    assert (products("softmax"), products("binary")) == (2, 1)


@pytest.mark.slow
def test_a_head_alone_outside_jit():
    head = new_head("linear", 3, 37)
    optimizer, before = nnx.Optimizer(head, hypdist.riemannian_sgd(1.0), wrt=nnx.Param), head.get_weights()
    grads = jax.grad(lambda head: hypdist.cross_entropy(head, FEATURES, LABELS).sum() / 6)(head)
    hypdist.fused_step(head, optimizer, head, lambda _: FEATURES, LABELS)
    assert_close(head.get_weights(), {k: v - getattr(grads, k)[...] for k, v in before.items()}, 1e-6)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rule": optax.adam(0.1)}, "Riemannian optimizers on its own"),
        ({"rule": optax.chain(optax.clip_by_global_norm(1), hypdist.riemannian_sgd(1))}, "global-norm"),
        ({"head": lambda: new_head("linear", 5, 37)}, "not among this optimizer's"),
        ({"encode": lambda model: model.head.lookup("kernel", np.arange(7))}, "uses LinearHead.kernel"),
        ({"weights": np.ones(3)}, r"weights must have shape \(7,\)"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"sample": object()}, "touched_rows"),
    ],
)
def test_what_cannot_be_fused_is_refused(changes, message):
    model, changes = Model("linear"), {"encode": Model.__call__} | changes
    optimizer = nnx.Optimizer(model, changes.pop("rule", hypdist.riemannian_sgd(1)), wrt=nnx.Param)
    head, before = changes.pop("head", lambda: model.head)(), model.head.get_weights()
    with pytest.raises(ValueError, match=message):
        hypdist.fused_step(model, optimizer, head, labels=LABELS, **changes)
    assert_close(model.head.get_weights(), before, 0)


def test_points_that_follow_a_learned_curvature_are_refused():
    head = new_head("distance", 3, 37, curvature=hypdist.LearnableCurvature())
    optimizer = nnx.Optimizer(head, hypdist.riemannian_sgd(1), wrt=nnx.Param)
    with pytest.raises(ValueError, match="learned curvature moves every point"):
        hypdist.fused_step(head, optimizer, head, lambda _: FEATURES, LABELS)
