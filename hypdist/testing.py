"""Helps you test your own model on simulated CPU meshes, and compile it for GPUs that you do not have."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from hypdist.sharding.cards import compile_only_devices
from hypdist.sharding.mesh import make_mesh, simulate_devices
from hypdist.sharding.table import unpadded

__all__ = ["assert_same_gradients", "assert_same_on_meshes", "compile_only_devices", "simulate_devices"]


_SHAPES = ((8, 1), (1, 8), (2, 4), (2, 3))


def assert_same_on_meshes(
    function: Callable[[], object],
    shapes: Iterable[tuple[int, int]] = _SHAPES,
    *,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Checks that a function gives the same result on several meshes as on one device.

    Call `simulate_devices` first, before any JAX operation.

    Args:
        function: Takes no arguments and returns a pytree of arrays. It is called once under each mesh, so
            build the model inside it. Padding differs by mesh, so return a head's `get_weights()` and not its
            parameters.
        shapes: The (data, model) sizes of the meshes to compare with 1×1. The default needs 8 devices.
        rtol: The relative tolerance, as in `numpy.testing.assert_allclose`.
        atol: The absolute tolerance.

    Raises:
        AssertionError: If a result differs or is NaN. The message names the leaf and the mesh.

    Example:
        >>> import hypdist
        >>> import numpy as np
        >>> from flax import nnx
        >>> len(hypdist.testing.simulate_devices(8))
        8
        >>> def logits():
        ...     head = hypdist.heads.LinearHead(2, 5, rngs=nnx.Rngs(0))
        ...     return head(np.ones((4, 2)))
        >>> hypdist.testing.assert_same_on_meshes(logits, shapes=[(2, 4)])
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
    """Checks that a model gives the same values and gradients on several meshes as on one device.

    The gradients are those of the sum of `function(build(), *inputs)`. They are taken under `jit`, for every
    parameter and every floating-point input, and compared without padding. Call `simulate_devices` first.

    Args:
        build: Creates the model. It is called once under each mesh, and must use a fixed seed.
        function: Maps the model and the inputs to an array, such as each row's loss.
        *inputs: The further arguments of `function`: arrays, or pytrees of them.
        shapes: The (data, model) sizes of the meshes to compare with 1×1. The default needs 8 devices.
        rtol: The relative tolerance, as in `numpy.testing.assert_allclose`.
        atol: The absolute tolerance.

    Raises:
        AssertionError: If a value or gradient differs or is NaN. The message names it and the mesh.

    Example:
        >>> import hypdist
        >>> import numpy as np
        >>> from flax import nnx
        >>> len(hypdist.testing.simulate_devices(8))
        8
        >>> def build():
        ...     return hypdist.heads.LinearHead(2, 5, rngs=nnx.Rngs(0))
        >>> x, labels = np.eye(2, dtype=np.float32), np.array([4, 0])
        >>> hypdist.testing.assert_same_gradients(build, hypdist.cross_entropy, x, labels, shapes=[(2, 4)])
    """
    float_argnums = [i for i, x in enumerate(inputs, 1) if _is_float(x)]

    def total(*arguments: object) -> tuple[Array, object]:
        values = function(*arguments)
        return jnp.sum(values), values

    def results() -> dict[str, object]:
        model = build()
        gradients = nnx.jit(nnx.grad(total, argnums=(0, *float_argnums), has_aux=True))
        (d_model, *d_inputs), values = gradients(model, *inputs)
        named = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(d_model)}
        return {"values": values, "parameters": unpadded(model, named), "inputs": d_inputs}

    assert_same_on_meshes(results, shapes, rtol=rtol, atol=atol)


def _is_float(tree: object) -> bool:
    return all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(tree))
