import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hypdist
from hypdist.heads import MatrixHead
from tests.cases import ALL, assert_close, new_head, on_mesh

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(22, 4)).astype(np.float32)
TOKENS, TARGETS = RNG.integers(22, size=(2, 3)), np.array([[21, 0, -100], [3, -100, 7]])


def dense(table):
    logits, counted = jnp.tanh(table[TOKENS]) @ table.T, TARGETS >= 0
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS.clip(0))
    return jnp.sum(counted * (losses + 0.1 * jax.nn.logsumexp(logits, axis=2) ** 2))


@pytest.mark.parametrize(
    "mesh, kind",
    [
        ((2, 4), AxisType.Auto),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(None, None), ((2, 2), AxisType.Explicit)]
        ),
    ],
)
def test_tied_embeddings_with_a_z_loss_and_ignored_targets(mesh, kind):
    def streamed(table, targets):
        x = jnp.tanh(table.at[TOKENS].get(**{"out_sharding": P()} if kind == AxisType.Explicit else {}))
        losses, z = hypdist.cross_entropy(table, x, targets, ignore_index=-100, return_logsumexp=True)
        return jnp.sum(losses + 0.1 * z**2), hypdist.top_k(table, x, 3)[1]

    with on_mesh(mesh, kind=kind):
        table = jax.device_put(TABLE, P("model")) if kind == AxisType.Explicit else TABLE
        (value, best), gradient = jax.jit(jax.value_and_grad(streamed, has_aux=True))(table, TARGETS)
    assert_close((value, gradient), jax.jit(jax.value_and_grad(dense))(TABLE), 1e-5)
    assert (np.asarray(best) == np.argsort(-np.tanh(TABLE[TOKENS]) @ TABLE.T)[..., :3]).all()


@pytest.mark.slow
def test_a_parameter_is_a_head_too_and_any_label_may_be_ignored():
    x, logits = TABLE[:2], TABLE[:2] @ TABLE.T
    found = hypdist.binary_cross_entropy(nnx.Param(jnp.array(TABLE)), x, np.array([1, 2]))
    assert_close(found, optax.sigmoid_binary_cross_entropy(logits, np.eye(22)[1:3]).sum(axis=1), 1e-5)
    found = hypdist.cross_entropy(TABLE, x, np.uint8([0, 2]), ignore_index=0)
    assert_close(found, np.array([0, -jax.nn.log_softmax(logits)[1, 2]]), 1e-5)


def test_mistakes_get_their_remedy():
    with pytest.raises(ValueError, match="or pass ignore_index=-100"):
        hypdist.cross_entropy(TABLE, TABLE[TOKENS], TARGETS)
    with pytest.raises(ValueError, match=r"a matrix \(classes, dim\), not LoRALinear"):
        hypdist.top_k(nnx.LoRALinear(4, 22, lora_rank=1, rngs=nnx.Rngs(0)), TABLE, 1)
    with pytest.raises(ValueError, match=r"MatrixHead\(matrix, transposed=True\)"):
        hypdist.top_k(TABLE.T, TABLE, 1)
    with pytest.raises(ValueError, match=r"22 classes of dim 4; pass x of shape \(\.\.\., 4\)"):
        hypdist.top_k(TABLE, TABLE[:, :3], 1)
    with pytest.raises(ValueError, match="for a matrix, take the gradient"):
        hypdist.fused_step(None, None, MatrixHead(TABLE), lambda _: TABLE[0], 0)
    with pytest.raises(ValueError, match=r"bias must have the shape \(22,\), one a class, not \(4,\)"):
        MatrixHead(TABLE, TABLE[0])
    with pytest.raises(ValueError, match="num_classes must be from 1 to the matrix's 22, not 23"):
        MatrixHead(TABLE, num_classes=23)
    with pytest.raises(ValueError, match="splits more than the leading axes"):
        hypdist.top_k(TABLE, TABLE, 1, batch_axes=P(None, "model"))
    for softcap in (0, -1.0, np.inf, np.nan):
        with pytest.raises(ValueError, match="softcap must be a positive number"):
            hypdist.cross_entropy(TABLE, TABLE[0], 0, softcap=softcap)
    with pytest.raises(ValueError, match="pass a Python number"):
        jax.jit(lambda softcap: hypdist.cross_entropy(TABLE, TABLE[0], 0, softcap=softcap))(30.0)


@pytest.mark.parametrize(
    "mask", [{"a": True, "b": False}, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)]
)
def test_a_decay_mask_is_optaxs(mask):
    params = {"a": TABLE, "b": {"c": TABLE[0]}}
    rules = (
        hypdist.riemannian_adam(0.1, weight_decay=0.5, mask=mask),
        optax.adamw(0.1, weight_decay=0.5, mask=mask),
    )
    assert_close(*(jax.jit(rule.update)(params, rule.init(params), params)[0] for rule in rules), 1e-4)
    with pytest.raises(ValueError, match="mask must be shaped like the parameters"):
        hypdist.riemannian_sgd(0.1, mask={"z": True}).init(params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@pytest.mark.sweep_beyond(4)
def test_a_head_is_the_same_through_linens_bridge(name):
    def losses(head, h):
        return hypdist.cross_entropy(head, hypdist.lift(head, h), np.array([0, 10]))

    with on_mesh((2, 2)):
        module = nnx.bridge.to_linen(lambda rngs: new_head(name, 4, 11))
        variables = module.init(jax.random.key(0), TABLE[:2], nnx_method=losses)
        found = jax.jit(lambda variables: module.apply(variables, TABLE[:2], nnx_method=losses))(variables)
        assert_close(found, losses(new_head(name, 4, 11), TABLE[:2]), 1e-5)
