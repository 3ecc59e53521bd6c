"""A language model's own output layer: its type, its orientation and the way that its batch is split."""

import re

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
from tests.cases import assert_close, new_head, on_mesh
from tools.compiled import temporary_bytes

pytestmark = pytest.mark.slow

AXES = ("data", "sequence", "tensor")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

RNG = np.random.default_rng(0)
TABLE, BIAS, X = (RNG.normal(size=shape).astype(np.float32) for shape in [(24, 8), (24,), (4, 6, 8)])
LABELS = RNG.integers(21, size=(4, 6))


def dense_losses(table, bias, x, classes=24):
    logits = (x @ table.T + bias)[..., :classes]
    return optax.softmax_cross_entropy_with_integer_labels(3 * jnp.tanh(logits / 3), LABELS)


def with_gradients(losses):
    """Gives the losses, and the gradients of their sum with a different weight for each."""

    def run(*arrays):
        values, pull_back = jax.vjp(losses, *arrays)
        return values, pull_back(0 * values + np.linspace(0, 1, 24, dtype=np.float32).reshape(4, 6))

    return jax.jit(run)


@pytest.mark.parametrize(
    "transposed, kind, rows",
    [
        (True, EXPLICIT, P("data", "sequence")),
        (False, AUTO, P("sequence", "tensor")),
        (False, EXPLICIT, P(("tensor", "data"), "sequence")),
        (True, AUTO, P(None, "data")),
    ],
)
@pytest.mark.sweep_beyond(2)
def test_a_padded_bfloat16_matrix_with_a_bias_and_rows_split_along_the_sequence(transposed, kind, rows):
    table, bias, x = (jnp.asarray(array, jnp.bfloat16) for array in (TABLE, BIAS, X))
    wide = [np.asarray(array, np.float32) for array in (table, bias, x)]
    expected, d_expected = with_gradients(lambda *arrays: dense_losses(*arrays, classes=21))(*wide)

    def losses(matrix, bias, x):
        told = {"class_axis": "tensor"} if kind == AUTO else {}
        head = MatrixHead(matrix, bias, transposed=transposed, num_classes=21, **told)
        return hypdist.cross_entropy(head, x, LABELS, softcap=3, batch_axes=rows if kind == AUTO else None)

    arrays = [np.asarray(array) for array in (table.T if transposed else table, bias, x)]
    with on_mesh((2, 2, 2), AXES, kind):
        specs = [P(None, "tensor") if transposed else P("tensor"), P(), rows]
        found, (d_matrix, d_bias, d_x) = with_gradients(losses)(*jax.device_put(arrays, specs))
    assert found.dtype == jnp.float32 and d_matrix.dtype == d_bias.dtype == d_x.dtype == jnp.bfloat16
    assert_close(found, expected, 1e-5)
    d_table = np.asarray(d_matrix).T if transposed else d_matrix
    assert_close((d_table, d_bias, d_x), d_expected, 2**-8)  # They are rounded once.


@pytest.mark.sweep
def test_a_matrix_may_be_split_along_its_dim_too_and_sampled():
    expected = with_gradients(lambda table, bias: dense_losses(table, bias, X))(TABLE, BIAS)

    def losses(table, bias):
        sample = hypdist.sample_classes(jax.random.key(0), LABELS, 24, 24)  # It has every class.
        head = MatrixHead(table.T, bias, transposed=True)
        return hypdist.cross_entropy(head, X, LABELS, softcap=3, sample=sample)

    with on_mesh((2, 4)):
        found = with_gradients(losses)(*jax.device_put((TABLE, BIAS), (P("model", "data"), P())))
    assert_close(found, expected, 1e-5)


def test_flaxs_layers_are_heads_even_if_the_devices_do_not_divide_their_classes():
    linear, embed = nnx.Linear(8, 24, rngs=nnx.Rngs(0)), nnx.Embed(24, 8, rngs=nnx.Rngs(0))
    linear.bias[...] = BIAS

    def streamed(layers):
        return sum(hypdist.cross_entropy(layer, X, LABELS, softcap=3) for layer in layers)

    def dense(layers):
        linear, embed = layers
        return dense_losses(linear.kernel[...].T, linear.bias[...], X) + dense_losses(
            embed.embedding[...], 0, X
        )

    with on_mesh((1, 5), kind=AUTO):
        found = with_gradients(streamed)((linear, embed))
    assert_close(found, with_gradients(dense)((linear, embed)), 1e-5)


def test_rankings_and_a_fused_step_keep_each_row_of_a_split_sequence_in_its_place():
    logits, weights = X @ TABLE.T + BIAS, RNG.uniform(size=(4, 6)).astype(np.float32)

    @nnx.jit
    def run(head, optimizer, x):
        best, ranks = hypdist.top_k(head, x, 2, exclude=LABELS)[1], hypdist.label_ranks(head, x, LABELS)
        return (
            best,
            ranks,
            hypdist.fused_step(head, optimizer, head, lambda _: x, LABELS, weights=weights, softcap=3),
        )

    with on_mesh((2, 2)):
        head = new_head("linear", 8, 24)
        head.set_weights({"kernel": TABLE, "bias": BIAS})
        optimizer = nnx.Optimizer(head, hypdist.riemannian_sgd(1.0), wrt=nnx.Param)
        best, ranks, losses = run(head, optimizer, jax.device_put(X, P(None, "data")))
    is_label = np.arange(24) == LABELS[..., None]
    np.testing.assert_array_equal(best, np.argsort(np.where(is_label, np.inf, -logits))[..., :2])
    np.testing.assert_array_equal(ranks, (logits > logits[is_label].reshape(4, 6, 1)).sum(axis=2))
    assert_close(losses, dense_losses(TABLE, BIAS, X), 1e-5)
    step = jax.jit(jax.grad(lambda table: jnp.sum(weights * dense_losses(table, BIAS, X))))(TABLE)
    assert_close(head.get_weights()["kernel"], TABLE - step, 1e-5)


@pytest.mark.parametrize("transposed, kind", [(True, AUTO), (False, EXPLICIT)])
def test_neither_the_table_nor_the_rows_are_copied(optimized, transposed, kind):
    classes, rows = 2**20, P("data", "sequence")

    def loss(matrix, bias, x, labels):
        head = MatrixHead(matrix, bias, transposed=transposed, class_axis="tensor")
        batch_axes = rows if kind == AUTO else None
        return hypdist.cross_entropy(head, x, labels, batch_axes=batch_axes, implementation="xla").mean()

    shapes = [(128, classes) if transposed else (classes, 128), (classes,), (4, 64, 128)]
    specs = (P(None, "tensor") if transposed else P("tensor"), P("tensor"), rows)
    with on_mesh((2, 2, 2), AXES, kind):
        arrays = [
            jax.ShapeDtypeStruct(one, jnp.bfloat16, sharding=spec)
            for one, spec in zip(shapes, specs, strict=True)
        ]
        labels = jax.ShapeDtypeStruct((4, 64), jnp.int32, sharding=rows)
        compiled = jax.jit(jax.grad(loss, (0, 1, 2)), out_shardings=specs).lower(*arrays, labels).compile()
    shard_bytes = classes * 128 * 2 / 2
    assert temporary_bytes(compiled) < shard_bytes / 16
    assert set(re.findall(r" (all-[\w-]+|collective-permute)\(", compiled.as_text())) == {"all-reduce"}


@pytest.mark.torch
@pytest.mark.parametrize(
    "name, softcap",
    [
        ("HuggingFaceTB/SmolLM2-135M", None),
        ("HuggingFaceTB/SmolLM2-135M", 30.0),
        ("distilbert/distilgpt2", None),
    ],
)
def test_a_real_models_loss_and_gradients_equal_pytorchs(optimized, name, softcap):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (
        "The ferry left an hour late, and by the time it reached the island the last bus had gone. "
        "We walked the four miles to the village, counting sheep and arguing about who had read the times."
    )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    inputs, targets = tokens[:36].reshape(3, 12), tokens[1:37].reshape(3, 12).clone()
    targets[1, :4] = -100
    with torch.no_grad():
        hidden = model.base_model(inputs).last_hidden_state
    table = model.get_output_embeddings().weight
    assert table is model.get_input_embeddings().weight

    logits = hidden.requires_grad_() @ table.T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    expected = loss.item(), tuple(one.numpy() for one in torch.autograd.grad(loss, (table, hidden)))

    def mean_loss(table, x, targets):
        losses = hypdist.cross_entropy(table, x, targets, ignore_index=-100, softcap=softcap)
        return losses.sum() / (targets != -100).sum()

    with on_mesh((2, 4), kind=EXPLICIT if len(table) % 4 == 0 else AUTO):
        classes = P("model") if len(table) % 4 == 0 else P()  # GPT-2 has 50,257.
        arrays = [one.detach().numpy() for one in (table, hidden, targets.int())]
        found = jax.jit(jax.value_and_grad(mean_loss, (0, 1)))(
            *jax.device_put(arrays, [classes, P(None, "data"), P(None, "data")])
        )
    assert_close(found, expected, 1e-4)
