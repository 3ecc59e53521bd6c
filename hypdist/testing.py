"""Helps you test your own model on simulated CPU meshes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.sharding.mesh import make_mesh, simulate_devices
from hypdist.sharding.table import unpadded

__all__ = ["assert_same_gradients", "assert_same_on_meshes", "simulate_devices"]


_SHAPES = ((8, 1), (1, 8), (2, 4), (2, 3))


def assert_same_on_meshes(
    function: Callable[[], object],
    shapes: Iterable[tuple[int, int]] = _SHAPES,
    *,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Calls `function` on a 1×1 mesh and on each (data, model) shape, and compares the pytrees it returns.

    Build the model inside `function`. Padding differs by mesh, so return a head's `get_weights()` and not
    its parameters. Call `simulate_devices` first, before any JAX operation.
    """

    def result(shape: tuple[int, int]) -> list[tuple[jax.tree_util.KeyPath, Array]]:
        with jax.set_mesh(make_mesh(*shape)):
            return jax.tree.leaves_with_path(jax.device_get(function()))

    expected = result((1, 1))
    for shape in shapes:
        for (path, value), (_, wanted) in zip(result(shape), expected, strict=True):
            where = f"result{jax.tree_util.keystr(path)} on mesh {shape[0]}x{shape[1]}, against 1x1"
            np.testing.assert_allclose(value, wanted, rtol=rtol, atol=atol, equal_nan=False, err_msg=where)


def assert_same_gradients(
    build: Callable[[], nnx.Module],
    function: Callable[..., Any],
    *inputs: object,
    shapes: Iterable[tuple[int, int]] = _SHAPES,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """As `assert_same_on_meshes`, for the array `function(build(), *inputs)` and the gradients of its sum.

    Those are taken under `jit`, for every parameter, without padding, and for every input that is of floats.
    """
    floats = [i for i, x in enumerate(inputs, 1) if _is_float(x)]

    def total(*arguments: object) -> tuple[Array, object]:
        values = function(*arguments)
        return jnp.sum(values), values

    def results() -> dict[str, object]:
        model = build()
        (d_model, *d_inputs), values = nnx.jit(nnx.grad(total, argnums=(0, *floats), has_aux=True))(
            model, *inputs
        )
        named = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(d_model)}
        return {"values": values, "parameters": unpadded(model, named), "inputs": d_inputs}

    assert_same_on_meshes(results, shapes, rtol=rtol, atol=atol)


def _is_float(tree: object) -> bool:
    return all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(tree))
