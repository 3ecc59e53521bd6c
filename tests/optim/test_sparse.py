import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from tests.cases import assert_close, new_head, on_mesh

WORDS = np.array([[3, 3, 20], [0, -1, 3], [20, 7, 7], [3, 1, -1]])  # Repeats, within and between data shards.
LABELS = np.array([5, 36, 5, 0])
RULES = {
    "adam": hypdist.riemannian_adam(0.05),
    "adagrad": hypdist.riemannian_adagrad(0.05),
    "sgd": optax.chain(optax.clip_by_global_norm(0.5), hypdist.riemannian_sgd(0.3, momentum=0.9)),
}


class Model(nnx.Module):
    def __init__(self, name, classes=37, words=21, **options):
        self.words = hypdist.Embedding(words, 4, rngs=nnx.Rngs(1))
        self.mix = nnx.Linear(4, 4, rngs=nnx.Rngs(2))
        self.head = new_head(name, 4, classes, **options)

    def weights(self):
        return self.words.get_weights(), self.head.get_weights(), np.asarray(self.mix.kernel[...])


@functools.partial(nnx.jit, static_argnums=3, donate_argnums=(0, 1))
def step(model, optimizer, seed, sparse):
    sample = hypdist.sample_classes(jax.random.key(seed), LABELS, model.head.num_classes, 6)

    def loss(model):
        x = hypdist.lift(model.head, model.mix(model.words(WORDS).sum(axis=1)))
        return hypdist.cross_entropy(model.head, x, LABELS, sample=sample).mean()

    with hypdist.touched_rows(
        model, optimizer, {model.head: sample.ids, model.words: WORDS} if sparse else {}
    ):
        optimizer.update(model, nnx.grad(loss)(model))
    return sample.ids


def trained(name, rule, sparse, seeds=(0, 0, 0)):
    model = Model(name)
    optimizer = nnx.Optimizer(model, RULES[rule], wrt=nnx.Param)
    for seed in seeds:
        step(model, optimizer, seed, sparse)
    return model.weights()


@pytest.mark.parametrize(
    "name, rule, mesh, kind",
    [
        ("distance", "sgd", (2, 3), AxisType.Explicit),
        ("fgg", "adagrad", (1, 4), AxisType.Auto),
        ("poincare", "adam", (2, 2), AxisType.Auto),
        ("hyperboloid-busemann", "adam", None, None),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_steps_on_the_same_rows_equal_dense_steps(name, rule, mesh, kind):
    with on_mesh(mesh, kind=kind):
        found = trained(name, rule, sparse=True)
    assert_close(found, trained(name, rule, sparse=False), 1e-4)


@pytest.mark.slow
def test_untouched_rows_and_their_moments_stay_bit_identical():
    with on_mesh((1, 4)):
        model = Model("poincare")
        optimizer = nnx.Optimizer(model, hypdist.riemannian_adam(0.1, weight_decay=0.1), wrt=nnx.Param)

        def arrays():
            state = optimizer.opt_state
            owners = model.head, state.mu["head"], state.nu["head"]
            return [np.array(getattr(owner, name)[...]) for owner in owners for name in ("kernel", "bias")]

        first = step(model, optimizer, 0, True)
        before = arrays()
        touched = np.isin(np.arange(40), second := step(model, optimizer, 1, True))
    assert set(first.tolist()) - set(second.tolist())  # Some rows have momentum, and sit this step out.
    for old, new in zip(before, arrays(), strict=True):
        assert old[~touched].tobytes() == new[~touched].tobytes()
        assert (old[touched] != new[touched]).any(axis=1).all()


@pytest.mark.parametrize("name, mesh", [("distance", (2, 4)), ("fgg", None)])
@pytest.mark.slow
def test_nothing_the_size_of_a_table_is_made_or_sent(name, mesh):
    def build():
        model = Model(name, classes=8_000_000, words=4_000_000)
        return model, nnx.Optimizer(model, RULES["adam"], wrt=nnx.Param)

    with on_mesh(mesh):
        graph, state = nnx.split(nnx.eval_shape(build))

        def update(state):
            step(*(both := nnx.merge(graph, state)), 0, True)
            return nnx.state(both)

        compiled = jax.jit(update, donate_argnums=0).lower(state).compile()
    memory = compiled.memory_analysis()
    assert (
        memory.temp_size_in_bytes < 2**16 and memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**10
    )
    assert not re.search(r"\d{6}[\],].* (all-\w+|reduce-scatter|copy)\(", compiled.as_text())


class Tied(nnx.Module):
    """One table both embeds the words and scores the classes."""

    def __init__(self, name):
        if name in ("embedding", "shared"):
            self.words = self.head = hypdist.Embedding(37, 4, rngs=nnx.Rngs(1))
        else:
            self.words = self.head = new_head(name, 4, 37)
        if name == "shared":
            self.head = new_head("linear", 4, 37)
            self.head.kernel = self.words.embedding

    def loss(self, words, sample):
        x = self.words.lookup(next(iter(self.words.class_dims)), words).sum(axis=1)[:, -4:]
        x = x if isinstance(self.head, hypdist.Embedding) else hypdist.lift(self.head, x)
        return hypdist.cross_entropy(self.head, x, LABELS, sample=sample).mean()


@pytest.mark.parametrize(
    "name, mesh, kind",
    [
        ("embedding", (2, 3), AxisType.Explicit),
        ("shared", None, None),
        ("distance", (1, 4), AxisType.Auto),
        ("fgg", (2, 2), AxisType.Explicit),
        ("hyperboloid-busemann", (2, 4), AxisType.Explicit),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(2)
def test_a_tied_table_gets_the_gradients_of_both_uses(name, mesh, kind):
    @functools.partial(nnx.jit, static_argnums=3)
    def tied_step(model, optimizer, words, sparse):
        sample = hypdist.sample_classes(jax.random.key(0), LABELS, 37, 6)
        tied = {model.head: (sample.ids, words)}
        ids = tied if model.head is model.words else {model.head: sample.ids, model.words: words}
        with hypdist.touched_rows(model, optimizer, ids if sparse else {}):
            optimizer.update(model, nnx.grad(Tied.loss)(model, words, sample))

    def change(words, sparse):
        model = Tied(name)
        before = model.head.get_weights()
        tied_step(model, nnx.Optimizer(model, RULES["sgd"], wrt=nnx.Param), words, sparse)
        return jax.tree.map(np.subtract, model.head.get_weights(), before)

    words = np.where(WORDS == 1, 36, WORDS)  # Some words are labels too, and some are not in the sample.
    with on_mesh(mesh, kind=kind):
        found = change(jax.device_put(words, mesh and jax.P("data")), sparse=True)
    assert_close(found, change(words, sparse=False), 1e-3)


def test_a_tie_to_a_module_that_cannot_be_narrowed_is_refused():
    model = Tied("embedding")
    model.words = nnx.Embed(37, 4, rngs=nnx.Rngs(0))
    model.words.embedding = model.head.embedding
    optimizer = nnx.Optimizer(model, RULES["sgd"], wrt=nnx.Param)
    with pytest.raises(ValueError, match="Embed, which would read the wrong rows"):
        hypdist.touched_rows(model, optimizer, {model.head: [1]}).__enter__()


def test_a_row_that_was_not_named_is_nan_and_the_whole_head_is_refused():
    model = Model("linear")
    before = model.weights()
    optimizer = nnx.Optimizer(model, RULES["adam"], wrt=nnx.Param)
    with hypdist.touched_rows(model, optimizer, {model.words: [2, 5], model.head: [1]}):
        rows = model.words([5, 6, -1])
        with pytest.raises(ValueError, match="holds only some rows"):
            hypdist.top_k(model.head, np.zeros((1, 4)), 1)
        with pytest.raises(ValueError, match="pass sample="):
            hypdist.cross_entropy(model.words, np.zeros((1, 4)), [2])
    np.testing.assert_array_equal(rows, [before[0]["embedding"][5], [np.nan] * 4, [0] * 4])
    np.testing.assert_equal(model.weights(), before)
    assert np.isnan(model.words([21, -2])).all()


@pytest.mark.parametrize(
    "rule, options, message",
    [
        (optax.adam(0.1), {}, "Riemannian optimizers"),
        (optax.MultiSteps(RULES["adam"], 2), {}, "keep no state"),
        (RULES["adam"], {"curvature": hypdist.LearnableCurvature()}, "learned curvature moves every point"),
    ],
)
def test_what_cannot_be_sparse_is_refused(rule, options, message):
    model = Model("poincare", **options)
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    with pytest.raises(ValueError, match=message), hypdist.touched_rows(model, optimizer, {model.head: [0]}):
        pass


@pytest.mark.parametrize("name", ["fgg", "poincare"])
def test_adagrad_keeps_one_number_a_row(name):
    head = new_head(name, 4, 9)
    optimizer = nnx.Optimizer(head, RULES["adagrad"], wrt=nnx.Param)
    assert [leaf.size for leaf in jax.tree.leaves(optimizer.opt_state)] == [1, 9, 9]
    expected, squares, axis = head.get_weights()["kernel"], 0, int(name != "fgg")
    for seed in range(2):
        grads = jax.tree.map(lambda x, s=seed: jax.random.normal(jax.random.key(s), x.shape), nnx.state(head))
        optimizer.update(head, grads)
        squares += jnp.mean(grads["kernel"][...] ** 2, axis, keepdims=True)
        expected = expected - 0.05 * grads["kernel"][...] / np.sqrt(squares)
    assert_close(head.get_weights()["kernel"], expected, 1e-6)
