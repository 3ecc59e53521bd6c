"""Memory and traffic, read from programs compiled for tables that are never allocated."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import hypdist
from hypdist.sharding.traffic import collective_bytes
from tests.cases import each, new_head, on_mesh, swept
from tools.compiled import compile_abstract, loss_and_gradients, temporary_bytes, train_step

MIB = 2**20


def temporaries(function, name, classes, batch=256):
    return temporary_bytes(compile_abstract(function, lambda: new_head(name, 64, classes, clamp=1.0), batch))


@pytest.mark.parametrize("name", swept(each("hyperboloid-busemann")))
def test_temporaries_do_not_grow_with_the_class_count(name):
    small, large = (temporaries(loss_and_gradients(), name, classes) for classes in (131_072, 1_310_720))
    assert large == small < 64 * MIB


def test_nor_do_those_of_top_k():
    small, large = (
        temporaries(lambda h, x, _: hypdist.top_k(h, x, 10), "fgg", n) for n in (131_072, 1_310_720)
    )
    assert large == small < 64 * MIB


@pytest.mark.parametrize("shape", [None, (2, 4)])
@pytest.mark.slow
def test_batch_4096_by_20_million_classes(shape):
    with on_mesh(shape):
        assert temporaries(loss_and_gradients(label_smoothing=0.1), "poincare", 20_000_000, 4096) < 64 * MIB


@pytest.mark.parametrize(
    "name",
    [
        "poincare",
        "fgg",
        "hyperboloid-busemann",
    ],
)
@pytest.mark.slow
@pytest.mark.sweep_beyond(1)
def test_collectives_do_not_grow_with_the_class_count(name):
    with on_mesh((1, 8)):
        small, large = (
            collective_bytes(compile_abstract(train_step, lambda n=n: new_head(name, 64, n), 256))
            for n in (100_000, 10_000_000)
        )
    assert 256 * 64 * 4 <= small == large < 2 * 256 * 64 * 4


@pytest.mark.parametrize("name, tables", [("poincare", 2), ("hyperboloid", 1)])
@pytest.mark.slow
def test_a_whole_step_holds_no_table_but_the_gradients(name, tables):
    assert temporaries(train_step, name, 2**22) < (tables + 0.2) * 2**22 * 64 * 4


def test_the_count_of_collective_bytes_sees_a_gather():
    with on_mesh((1, 8)):
        table = jax.device_put(jnp.zeros((80, 3)), P("model"))
        assert collective_bytes(jax.jit(lambda t: jax.reshard(t, P())).lower(table).compile()) == 80 * 3 * 4


@pytest.mark.parametrize(
    "dim, classes, products", [(64, 4096, 3), (64, 8192, 4), (256, 16_384, 3), (256, 32_768, 4)]
)
def test_a_small_table_is_not_multiplied_again(dim, classes, products):
    compiled = compile_abstract(loss_and_gradients(), lambda: new_head("poincare", dim, classes), 256)
    shapes = re.findall(r"f32\[(\d+),(\d+)\]\S* dot\(", compiled.as_text())
    assert sum("1" not in shape for shape in shapes) == products
    assert temporary_bytes(compiled) < 32 * MIB
