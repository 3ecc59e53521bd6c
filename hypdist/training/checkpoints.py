"""Asynchronous Orbax checkpoints that open on any mesh.

A checkpoint is a flat dictionary from a variable's dotted path to its array. Class axes are saved with
the padding that they had. All padding is zeros, so loading may cut it or extend it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from orbax.checkpoint import v1 as ocp

from hypdist.errors import UsageError
from hypdist.heads import Head

KEPT = 2


def _names(state: nnx.State) -> list[str]:
    paths = (
        jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(state)
    )
    return [path.removesuffix(".value") for path in paths]


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _arrays(state: nnx.State) -> dict[str, Array]:
    leaves = (jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state))
    return dict(zip(_names(state), leaves, strict=True))


@jax.jit
def all_finite(state: nnx.State) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in _arrays(state).values()]).all()


def saved_steps(directory: Path) -> list[int]:
    """The steps with a finished checkpoint. Orbax renames each folder to its step when it is whole."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


class Saver:
    """Writes in the background and keeps the newest checkpoints. Leaving the `with` waits for the last."""

    def __init__(self, directory: Path) -> None:
        self._checkpointer = ocp.training.Checkpointer(
            directory.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(KEPT),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, state: nnx.State) -> None:
        self._checkpointer.save_async(step, _arrays(state), force=True)

    def close(self) -> None:
        self._checkpointer.close()


def restore(directory: Path, step: int, like: nnx.State, head: Head) -> nnx.State:
    """The saved values of the variables in `like`, which may be only some of those saved, in its sharding."""
    path, wanted = (directory / str(step)).resolve(), _arrays(like)
    context = ocp.Context()
    context.array.loading.enable_padding_and_truncation = True
    context.pytree.loading.partial_load = True
    try:
        with context:
            _check_shapes(path, ocp.metadata(path).metadata, wanted, head)
            shapes = {
                name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
                for name, x in wanted.items()
            }
            loaded = ocp.load(path, shapes)
    except UsageError:
        raise
    except Exception as error:  # Orbax and TensorStore report a damaged file with many types.
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"cannot read {path}: {cause}; move it away to use the checkpoint before it"
        ) from error

    def value(name: str, leaf: Array) -> Array:
        return (
            jax.random.wrap_key_data(loaded[name], impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else loaded[name]
        )

    return jax.tree.unflatten(jax.tree.structure(like), map(value, wanted, jax.tree.leaves(like)))


def _check_shapes(path: Path, saved: dict[str, Any], wanted: dict[str, Array], head: Head) -> None:
    """Orbax would cut or pad any axis without a word, and only a class axis may differ."""
    for name, array in wanted.items():
        found, expected = tuple(saved[name].shape) if name in saved else None, list(array.shape)
        *owner, parameter = name.split(".")
        if found and owner[-1:] == ["head"] and "encoder" not in owner and len(found) == len(expected):
            class_dim = head.class_dims[parameter]
            expected[class_dim] = max(found[class_dim], head.num_classes)
        if found != tuple(expected):
            raise UsageError(
                f"{path} holds {f'shape {found}' if found is not None else 'nothing'} for {name}, and this "
                f"model needs {array.shape}; use the encoder and settings that it was trained with"
            )
