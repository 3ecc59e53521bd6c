"""Index arithmetic on a packed batch, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from hypdist.encoders.bag.entries import cumulative_sum, distinct, owners_of
from tests.cases import on_mesh


@pytest.mark.parametrize("shape", [None, (2, 2)])
@pytest.mark.parametrize("lengths", [[3], [0, 2, 0, 0, 3, 1], [4, 4, 0], [0, 0]])
def test_each_entry_finds_its_row_and_padding_the_last(shape, lengths):
    expected = np.repeat(np.arange(len(lengths)), lengths)
    expected = np.pad(expected, (0, 8 - len(expected)), constant_values=len(lengths) - 1)
    with on_mesh(shape, kind=AxisType.Auto):
        np.testing.assert_array_equal(jax.jit(owners_of, static_argnums=1)(jnp.array(lengths), 8), expected)


def test_ids_are_numbered_as_they_first_appear():
    numbers, ids, count = jax.jit(distinct, static_argnums=1)(jnp.array([7, -1, 0, 7, 3, 0, -1]), 9)
    assert (numbers.tolist(), ids.tolist(), count) == ([0, -1, 1, 0, 2, 1, -1], [7, 0, 3, 9, 9, 9, 9], 3)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_sums_in_a_loop(platform):
    lowered = jax.jit(cumulative_sum).trace(np.ones(100, np.int32)).lower(lowering_platforms=(platform,))
    assert ("stablehlo.while" in lowered.as_text()) == (platform == "cpu")
