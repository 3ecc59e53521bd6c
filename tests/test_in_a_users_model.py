"""The heads, the loss and the optimizer together, in a training loop that is not ours."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hypdist
from hypdist.testing import assert_same_on_meshes
from tests.cases import assert_close, new_head, on_mesh
from tools import reference

RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(7, 3)).astype(np.float32), np.array([0, 12, 5, -1, 7, 3, 9])


class Small(nnx.Module):
    def __init__(self, name):
        self.encoder = nnx.Linear(3, 4, rngs=nnx.Rngs(1))
        self.curvature = hypdist.LearnableCurvature(0.7)
        self.head = new_head(name, 4, 13, **({"curvature": self.curvature} if name == "poincare" else {}))

    def loss(self):
        c = self.curvature()
        return (
            hypdist.cross_entropy(
                self.head, hypdist.lift(self.head, self.encoder(FEATURES), c=c), LABELS, c
            ).sum()
            / 6
        )

    def weights(self):
        return self.head.get_weights() | {
            "encoder": np.array(self.encoder.kernel[...]),
            "ln c": np.array(self.curvature.raw[...]),
        }


def change_in_one_step(name, tx):
    model = Small(name)
    before = model.weights()

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(Small.loss)(model)
        optimizer.update(model, grads)
        return loss

    loss = step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    return loss, jax.tree.map(np.subtract, model.weights(), before)


@pytest.mark.parametrize(
    "tx, shapes",
    [
        (hypdist.riemannian_sgd(0.5), [(4, 1), (1, 4), (2, 2)]),
        (optax.chain(optax.clip_by_global_norm(0.1), hypdist.riemannian_sgd(0.5)), [(4, 1), (1, 4), (2, 2)]),
        (hypdist.riemannian_adam(0.1), [(8, 1), (1, 8), (2, 4), (2, 3)]),
    ],
    ids=["sgd", "clipped", "adam"],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_a_step_is_the_same_on_every_mesh(tx, shapes):
    assert_same_on_meshes(lambda: change_in_one_step("poincare", tx), shapes)


@pytest.mark.slow
def test_a_sharded_sgd_step_is_the_dense_gradient():
    with on_mesh((2, 4)):
        _, change = change_in_one_step("pv", hypdist.riemannian_sgd(1.0))

    def dense(w):
        head = {"kernel": w["kernel"], "bias": w["bias"]}
        logits = reference.logits("pv", head, FEATURES @ w["encoder"], jnp.exp(w["ln c"]), tangent=True)
        return -reference.cross_entropy(logits, LABELS).sum() / 6

    weights = jax.tree.map(np.float64, Small("pv").weights())
    with jax.enable_x64():
        assert_close(change, jax.jit(jax.grad(dense))(weights), 1e-4)


def test_the_mesh_comparison_can_fail():
    with pytest.raises(AssertionError, match="on mesh 8x1"):
        assert_same_on_meshes(lambda: jax.sharding.get_abstract_mesh().size)


class LanguageModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "tensor"))
        self.backbone = nnx.Linear(6, 16, use_bias=False, dtype=jnp.bfloat16, kernel_init=init, rngs=rngs)
        self.head = new_head("poincare", 16, 101, class_axis="tensor", curvature=hypdist.LearnableCurvature())

    def loss(self, tokens, labels):
        activations = self.backbone(tokens)
        assert (activations.shape, activations.dtype) == ((4, 5, 16), jnp.bfloat16)
        losses = hypdist.cross_entropy(self.head, hypdist.lift(self.head, activations, scale=0.25), labels)
        return losses.sum() / (labels >= 0).sum()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_a_head_drops_into_a_model_with_its_own_mesh_and_optimizers(kind):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4, 5, 6)).astype(np.float32), rng.integers(-1, 101, (4, 5))
    tx = optax.multi_transform(
        {"backbone": optax.adamw(0.03), "head": hypdist.riemannian_adam(0.03)},
        lambda params: jax.tree.map_with_path(lambda path, _: path[0].key, params),
    )

    def train(shape):
        @nnx.jit
        def step(model, optimizer, tokens, labels):
            loss, grads = nnx.value_and_grad(LanguageModel.loss)(model, tokens, labels)
            optimizer.update(model, grads)
            return loss

        with on_mesh(shape, ("fsdp", "tensor"), kind):
            model = LanguageModel()
            optimizer = nnx.Optimizer(model, optax.MultiSteps(tx, 2), wrt=nnx.Param)
            return model, np.array(
                [step(model, optimizer, *jax.device_put(data, P("fsdp"))) for _ in range(40)]
            )

    model, losses = train((2, 4))
    assert losses[0] == losses[1] > losses[2] and losses[-1] < losses[0] / 4
    assert model.head.bias[...].addressable_shards[0].data.shape == (26, 16)
    np.testing.assert_allclose(losses, train((1, 1))[1], rtol=0.02)


@pytest.mark.slow
def test_importing_hypdist_is_light():
    program = """
import sys, jax, hypdist, tools.benchmark
heavy = {"grain", "orbax", "tensorboardX", "sklearn", "tyro", "matplotlib", "hypdist.data"}
assert not heavy & set(sys.modules)
assert len(hypdist.testing.simulate_devices(3)) == 3  # So no device was touched.
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
