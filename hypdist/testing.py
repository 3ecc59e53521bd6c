"""Helps you test your own model on simulated CPU meshes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from hypdist.sharding.mesh import make_mesh, simulate_devices

__all__ = ["assert_same_on_meshes", "simulate_devices"]


def assert_same_on_meshes(
    function: Callable[[], Any],
    shapes: Iterable[tuple[int, int]] = ((8, 1), (1, 8), (2, 4), (2, 3)),
    *,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Calls `function` on a 1×1 mesh and on each (data, model) shape, and compares the pytrees it returns.

    Build the model inside `function`. Padding differs by mesh, so return a head's `get_weights()` and not
    its parameters. Call `simulate_devices` first, before any JAX operation.
    """

    def result(shape: tuple[int, int]) -> Any:
        with jax.set_mesh(make_mesh(*shape)):
            return jax.tree.leaves_with_path(jax.device_get(function()))

    expected = result((1, 1))
    for shape in shapes:
        for (path, value), (_, wanted) in zip(result(shape), expected, strict=True):
            where = f"result{jax.tree_util.keystr(path)} on mesh {shape[0]}x{shape[1]}, against 1x1"
            np.testing.assert_allclose(value, wanted, rtol=rtol, atol=atol, equal_nan=False, err_msg=where)
