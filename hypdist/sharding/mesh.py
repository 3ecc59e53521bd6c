"""hypdist's own mesh, on real or simulated devices."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from hypdist.cores import usable_cores
from hypdist.errors import UsageError, require_positive

DATA = "data"
MODEL = "model"


def make_mesh(
    data: int = 1, model: int | None = None, *, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """Makes a mesh whose axis `data` splits the batch and whose axis `model` splits the classes.

    Build and call your model under `jax.set_mesh(mesh)`. Heads and `Embedding`s then shard themselves.

    Args:
        data: The number of devices that split the batch.
        model: The number of devices that split the classes. Defaults to the device count // `data`.
        devices: The devices to use, by default `jax.devices()`. A smaller mesh takes the first of them.

    Returns:
        A `jax.sharding.Mesh` of shape (data, model), with Explicit axes.

    Raises:
        ValueError: If a size is not positive, or there are too few devices.

    Example:
        >>> import hypdist
        >>> devices = hypdist.testing.simulate_devices(8)
        >>> dict(hypdist.make_mesh(data=2, devices=devices).shape)
        {'data': 2, 'model': 4}
    """
    require_positive(data=data, model=model)
    devices = jax.devices() if devices is None else devices
    if model is None:
        model = max(1, len(devices) // data)
    size = data * model
    if size > len(devices):
        raise UsageError(
            f"mesh {data}x{model} needs {size} devices and this machine has {len(devices)}; "
            f"add --simulate {size}, or in Python first call hypdist.testing.simulate_devices({size})"
        )
    slices = {getattr(device, "slice_index", 0) for device in devices[:size]}
    if len(slices) > 1:
        # The devices span several slices, such as the hosts of a GPU cluster. Keeping their order puts
        # neighbouring devices along `model`.
        grid = np.reshape(devices[:size], (data, model))
    else:
        # The flag lets a mesh axis take only part of one axis of a TPU slice's physical grid.
        grid = mesh_utils.create_device_mesh((data, model), devices[:size], allow_split_physical_axes=True)
    return Mesh(grid, (DATA, MODEL), axis_types=(AxisType.Explicit,) * 2)


def with_auto_axes(mesh: Mesh) -> Mesh:
    """The same mesh, with every axis in Auto mode."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def use_cpu_cores(most: int = 8) -> None:
    """Gives JAX one CPU device for each core that this process may use.

    XLA spreads a small tile over threads badly, so on a CPU it is faster to give each core a shard of the
    classes. Call this before any JAX operation, and then use `make_mesh`. It does not affect accelerators,
    and does nothing if the number of CPU devices was set already.

    Args:
        most: The largest number of devices to create.

    Raises:
        ValueError: If `most` is not positive, or JAX has already started with its default device count.

    Example:
        >>> import hypdist
        >>> import jax
        >>> hypdist.use_cpu_cores()
        >>> hypdist.make_mesh().shape["model"] == jax.device_count()
        True
    """
    require_positive(most=most)
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen or jax.config.values["jax_num_cpu_devices"] >= 0:
        return
    try:
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), most))
    except RuntimeError:
        raise UsageError("JAX has already started; call use_cpu_cores before any JAX operation") from None


def simulate_devices(count: int) -> Sequence[jax.Device]:
    """Makes JAX run on simulated CPU devices, so that you can test sharded code on any machine.

    JAX fixes its devices at its first operation, so call this first, such as at the top of `conftest.py`. A
    later call succeeds if JAX has enough CPU devices already.

    Args:
        count: The number of devices for each process.

    Returns:
        The devices. In a job of several processes, those of all the processes.

    Raises:
        ValueError: If `count` is not positive, or JAX has already started with fewer devices.

    Example:
        >>> import hypdist
        >>> devices = hypdist.testing.simulate_devices(8)
        >>> len(devices), devices[0].platform
        (8, 'cpu')
    """
    require_positive(simulate=count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:  # JAX has started, perhaps with enough of them.
        pass
    else:
        jax.config.update("jax_platforms", "cpu")
    devices = jax.local_devices(backend="cpu")
    if len(devices) < count:
        raise UsageError(
            f"cannot simulate {count} devices: JAX has already started with {len(devices)}; "
            f"call hypdist.testing.simulate_devices({count}) before any JAX operation"
        )
    return devices[:count] if jax.process_count("cpu") == 1 else jax.devices("cpu")


def real_or_simulated_devices(count: int) -> Sequence[jax.Device]:
    """Returns `count` of this machine's accelerators, or simulated CPU devices if it has too few."""
    require_positive(devices=count)
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()[:count] if jax.device_count() >= count else simulate_devices(count)
