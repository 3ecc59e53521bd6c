"""`hypdist.save` and `hypdist.restore`, in a training loop that is not ours."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from orbax.checkpoint import v1 as ocp

import hypdist
from hypdist.sharding.arrays import arrays_of
from tests.cases import assert_close, new_head, on_mesh
from tests.processes import PIPES, succeed
from tests.small_run import snapshot
from tools.launch import free_port

RULES = {
    "adam": hypdist.riemannian_adam(0.1),
    "adagrad": hypdist.riemannian_adagrad(0.1),
    "optax": optax.adam(0.1),
}


class Model(nnx.Module):
    def __init__(self, name):
        self.words = hypdist.Embedding(21, 4, rngs=nnx.Rngs(1))
        self.dropout = nnx.Dropout(0.2, rngs=nnx.Rngs(2))
        self.curvature = hypdist.LearnableCurvature(0.7)
        self.head = new_head(name, 4, 13, **({"curvature": self.curvature} if name == "poincare" else {}))


def build(name, rule):
    model = Model(name)
    return {"model": model, "optimizer": nnx.Optimizer(model, RULES[rule], wrt=nnx.Param)}


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer):
    def loss(model):
        x = hypdist.lift(model.head, model.dropout(model.words(np.array([20, 3, 0]))))
        return hypdist.cross_entropy(model.head, x, np.array([12, 0, 5])).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def weights(model):
    return model.words.get_weights(), model.head.get_weights(), np.array(model.curvature.raw[...])


@pytest.mark.parametrize(
    "name, rule, kind, abstract",
    [
        ("poincare", "adam", AxisType.Explicit, True),
        ("fgg", "adagrad", AxisType.Auto, True),
        ("cosine", "optax", AxisType.Explicit, False),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_training_goes_on_unchanged_on_another_mesh(tmp_path, name, rule, kind, abstract):
    with on_mesh((1, 8), kind=kind):
        state = build(name, rule)
        step(**state)
        hypdist.save(tmp_path / "step[1]", state)
        step(**state)
    with on_mesh((2, 3), kind=kind):
        like = nnx.eval_shape(lambda: build(name, rule)) if abstract else build(name, rule)
        restored = hypdist.restore(tmp_path / "step[1]", like)
        moments = jax.tree.leaves(restored["optimizer"].opt_state)
        assert all(x.sharding.shard_shape(x.shape).count(5) == 1 for x in moments if 15 in x.shape)
        assert sum(15 in x.shape for x in moments) >= 2
        step(**restored)
    assert_close(weights(restored["model"]), weights(state["model"]), 1e-4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A head of 13 classes, padded to 16, and its weights."""
    folder = tmp_path_factory.mktemp("saved")
    with on_mesh((1, 4)):
        head = new_head("linear", 4, 13)
        head.set_weights({"kernel": np.arange(52).reshape(13, 4), "bias": -np.arange(13)})
        hypdist.save(folder, {"head": head, "step": jnp.int32(7)})
    return folder, head.get_weights()


@pytest.mark.parametrize("mesh, kind", [(None, None), ((1, 5), AxisType.Auto)])
def test_a_part_of_the_tree_opens_on_any_mesh_or_none(saved, mesh, kind):
    with on_mesh(mesh, kind=kind):
        head = hypdist.restore(saved[0], {"head": nnx.eval_shape(lambda: new_head("linear", 4, 13))})["head"]
    np.testing.assert_equal(head.get_weights(), saved[1])
    assert head.kernel[...].addressable_shards[0].data.shape == ((3, 4) if mesh else (13, 4))
    assert hypdist.restore(saved[0], {"step": 0}) == {"step": 7}


@pytest.mark.parametrize(
    "name, dim, classes, options, message",
    [
        ("linear", 4, 14, {}, r"holds shape \(13,\) for head.bias, and this model needs \(14,\)"),
        ("linear", 4, 12, {}, r"needs \(12,\)"),
        ("linear", 4, 16, {}, r"needs \(16,\)"),
        ("linear", 3, 13, {}, r"shape \(13, 4\) for head.kernel, and this model needs \(13, 3\)"),
        ("linear", 4, 13, {"param_dtype": jnp.bfloat16}, "holds float32 for head.bias"),
        ("cosine", 4, 13, {}, "holds head.bias, which this model lacks"),
        ("distance", 4, 13, {}, "holds nothing for head.prototypes"),
    ],
)
def test_another_model_is_refused(saved, name, dim, classes, options, message):
    with on_mesh((1, 4)), pytest.raises(ValueError, match=message):
        hypdist.restore(saved[0], {"head": nnx.eval_shape(lambda: new_head(name, dim, classes, **options))})


def test_nothing_is_overwritten_and_what_cannot_be_saved_is_refused(saved, tmp_path):
    before = snapshot(saved[0])
    with pytest.raises(ValueError, match="exists already"):
        hypdist.save(saved[0], {"step": 8})
    assert snapshot(saved[0]) == before
    for tree, message in [
        ({"name": "first"}, "name is a str"),
        ({}, "no arrays"),
        (np.ones(3), "put this one in a dictionary"),
        ({"a.b": 1, "a": {"b": 2}}, "2 leaves of this tree have the dotted path a.b"),
        ({"x": jax.ShapeDtypeStruct((3,), "float32")}, "only a shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            hypdist.save(tmp_path / "new", tree)
    with pytest.raises(ValueError, match="there is no checkpoint"):
        hypdist.restore(tmp_path / "new", {"step": 0})
    with pytest.raises(ValueError, match="cannot read"):
        hypdist.restore(tmp_path, {"step": 0})


def test_a_value_that_changed_on_the_disk_is_found(tmp_path):
    hypdist.save(tmp_path, {"x": jnp.ones(3)})
    metadata = json.loads((tmp_path / "_CHECKPOINT_METADATA").read_text())
    metadata["custom_metadata"]["checksums"]["x"] += 1
    (tmp_path / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="x is not what was saved"):
        hypdist.restore(tmp_path, {"x": jnp.zeros(3)})


def test_numbers_keys_host_arrays_and_ties_come_back(tmp_path, monkeypatch):
    def tree(n):
        words, head = hypdist.Embedding(5, 2, rngs=nnx.Rngs(n)), new_head("cosine", 2, 5)
        head.kernel = words.embedding
        others = {"a/b": np.full(2, n / 3), "key": jax.random.key(n), "narrow": jnp.full(2, n, jnp.bfloat16)}
        others["attention"] = {"key": np.full(2, n), "value": np.full(2, -n)}
        return words, head, others, [2**40 * n, n / 3, bool(n), np.float32(n), None, jnp.tanh]

    monkeypatch.chdir(tmp_path)
    hypdist.save("in/here", tree(1))
    like = tree(0)
    words, head, others, numbers = hypdist.restore("in/here", like)
    assert head.kernel is words.embedding
    np.testing.assert_equal(words.get_weights(), tree(1)[0].get_weights())
    np.testing.assert_equal(like[0].get_weights(), tree(0)[0].get_weights())
    np.testing.assert_equal(*jax.device_get((arrays_of(others), arrays_of(tree(1)[2]))))
    assert numbers == tree(1)[3] and [*map(type, numbers)] == [*map(type, like[3])]


@pytest.mark.slow
def test_linens_variables_and_their_moments_are_padded_anew(tmp_path):
    class Words(linen.Module):
        @linen.compact
        def __call__(self, ids):
            return nnx.bridge.to_linen(hypdist.Embedding, 13, 4, name="words")(ids)

    def initial():
        variables = Words().init(jax.random.key(0), np.arange(2))
        return variables, RULES["adam"].init(variables)

    with on_mesh((1, 8), kind=AxisType.Auto):
        hypdist.save(tmp_path, state := jax.jit(initial)())
    with on_mesh((1, 3), kind=AxisType.Auto):
        (table,) = jax.tree.leaves(hypdist.restore(tmp_path, jax.eval_shape(initial))[0])
    np.testing.assert_array_equal(table, np.asarray(jax.tree.leaves(state[0])[0])[:15])
    assert table.sharding.shard_shape(table.shape) == (5, 4)


@pytest.mark.slow
@pytest.mark.sweep
def test_an_equinox_model_keeps_its_functions_and_its_head_is_padded_anew(tmp_path):
    class Network(eqx.Module):
        body: eqx.nn.MLP
        head: hypdist.heads.Head

    def initial(seed):
        network = Network(eqx.nn.MLP(2, 4, 3, 1, key=jax.random.key(seed)), new_head("linear", 4, 13))
        return network, RULES["adam"].init(eqx.filter(network, eqx.is_array))

    with on_mesh((1, 4)):
        hypdist.save(tmp_path, saved := initial(1))
    with on_mesh((1, 5), kind=AxisType.Auto):
        network, state = hypdist.restore(tmp_path, initial(0))
        outputs = network.body(np.ones(2))
    with on_mesh((1, 4)):
        np.testing.assert_allclose(outputs, saved[0].body(np.ones(2)), rtol=1e-6)
    np.testing.assert_equal(network.head.get_weights(), saved[0].head.get_weights())
    assert network.head.kernel.shape == state.mu.head.kernel.shape == (15, 4)


def test_a_users_own_checkpointer_does_the_same(tmp_path):
    def load(classes, **others):
        like = hypdist.Checkpointable(nnx.eval_shape(lambda: new_head("linear", 4, classes)))
        return checkpointer.load_checkpointables(3, {"head": like, **others})

    with ocp.training.Checkpointer(tmp_path) as checkpointer:
        with on_mesh((1, 4)):
            head = new_head("linear", 4, 13)
            parts = {"head": hypdist.Checkpointable(head), "data": {"epoch": 2}}
            checkpointer.save_checkpointables_async(3, parts).result()
        with on_mesh((1, 5), kind=AxisType.Auto):
            loaded = load(13, data=None)
            with pytest.raises(ValueError, match=r"needs \(14,\)"):
                load(14)
    assert loaded["data"] == {"epoch": 2} and loaded["head"].tree.kernel.shape == (15, 4)
    np.testing.assert_equal(loaded["head"].tree.get_weights(), head.get_weights())


IN_TWO_PROCESSES = """
import sys, jax, hypdist
from flax import nnx
from orbax.checkpoint import v1 as ocp
address, index, folder = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
key = jax.random.key(3)  # Each process has its own.
def build():
    return hypdist.Embedding(13, 4, rngs=nnx.Rngs(0))
with jax.set_mesh(hypdist.make_mesh(1, 4)):
    words = nnx.jit(build)()
    hypdist.save(f"{folder}/ours", {"words": words, "key": key, "step": 7})
    ocp.save_checkpointables(f"{folder}/theirs", {"words": hypdist.Checkpointable(words)})
with jax.set_mesh(hypdist.make_mesh(2, 2)):
    ours = hypdist.restore(f"{folder}/ours", {"words": nnx.eval_shape(build), "key": key, "step": 0})
    like = hypdist.Checkpointable(nnx.eval_shape(build))
    theirs = ocp.load_checkpointables(f"{folder}/theirs", {"words": like})
for found in (ours["words"], theirs["words"].tree):
    assert (found.get_weights()["embedding"] == words.get_weights()["embedding"]).all()
assert ours["step"] == 7
"""


@pytest.mark.slow
@pytest.mark.sweep
def test_two_processes_save_and_restore_their_own_shards(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-c", IN_TWO_PROCESSES, address]
    succeed([subprocess.Popen([*command, str(index), tmp_path], **PIPES) for index in range(2)])
    alone = hypdist.Embedding(13, 4, rngs=nnx.Rngs(0))
    restored = hypdist.restore(tmp_path / "ours", {"words": alone})["words"]
    assert_close(restored.get_weights(), alone.get_weights(), 1e-6)
    assert len([*tmp_path.glob("ours/*/ocdbt.process_*")]) == 2
