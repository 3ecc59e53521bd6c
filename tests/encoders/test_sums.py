"""The trainer's own embedding step, against `touched_rows` and a gradient from JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import hypdist
from hypdist.encoders.bag import sums as bags
from hypdist.optim.in_place import InPlace
from tests.cases import assert_close, on_mesh

RNG = np.random.default_rng(0)
ENTRIES = bags.Entries(
    np.append(RNG.choice([0, 1, 2, 3, 5, 8, 9, 10, 11, 12, 28], 41), [-1] * 4).astype(np.int32),
    np.append(RNG.normal(size=41), [0] * 4).astype(np.float32),
    np.sort(RNG.integers(6, size=45)).astype(np.int32),
)
TARGET = RNG.normal(size=(6, 4)).astype(np.float32)
DROPPED = ENTRIES._replace(weights=ENTRIES.weights * ~np.isin(ENTRIES.ids, [3, 28]) * (RNG.random(45) < 0.7))
"""As after dropout. Rows 3 and 28 have no gradient left, and their moments must move them all the same."""


def in_place(table, optimizer, entries):
    sums = bags.sums(table, entries, 6)
    update = InPlace(table, optimizer, table)
    optimizer.update(table, jax.tree.map(jnp.zeros_like, nnx.state(table, nnx.Param)))
    return sums, bags.update(table, update, entries, sums - TARGET)


def by_touched_rows(table, optimizer, entries):
    def loss(table):
        sums = jax.ops.segment_sum(entries.weights[:, None] * table(entries.ids), entries.owners, 6)
        return jnp.sum((sums - TARGET) ** 2) / 2, sums

    with hypdist.touched_rows(table, optimizer, {table: entries.ids}):
        grads, sums = nnx.grad(loss, has_aux=True)(table)
        optimizer.update(table, grads)
    return sums, jnp.sum(grads["embedding"][...] ** 2)


@pytest.mark.parametrize(
    "shape, rule",
    [
        ((2, 2), hypdist.riemannian_adam(0.1, weight_decay=0.1)),
        pytest.param((1, 1), hypdist.riemannian_adagrad(0.1), marks=pytest.mark.slow),
    ],
)
def test_it_takes_the_same_steps_over_many_chunks_and_rounds(monkeypatch, shape, rule):
    monkeypatch.setattr(bags, "CHUNK", 2 * 4)
    monkeypatch.setattr(bags, "ROUND", 3 * 4)

    batches = ENTRIES, ENTRIES, ENTRIES, DROPPED

    def trained(step):
        table = hypdist.Embedding(29, 4, rngs=nnx.Rngs(0), row_axis=("data", "model"))
        optimizer, step = nnx.Optimizer(table, rule, wrt=nnx.Param), nnx.jit(step)
        return [step(table, optimizer, entries) for entries in batches], table.get_weights()

    with on_mesh(shape, kind=AxisType.Auto):
        assert_close(trained(in_place), trained(by_touched_rows), 1e-5)
