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
    """A mesh with Explicit axes `data` (splits the batch) and `model` (splits the classes).

    `model` defaults to all the devices that `data` leaves. A smaller mesh takes the first devices.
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
    if len({getattr(device, "slice_index", 0) for device in devices[:size]}) > 1:
        grid = np.reshape(
            devices[:size], (data, model)
        )  # As the hosts of a GPU cluster. Neighbours share `model`.
    else:  # On a TPU slice, an axis of the mesh may be a part of a physical one.
        grid = mesh_utils.create_device_mesh((data, model), devices[:size], allow_split_physical_axes=True)
    return Mesh(grid, (DATA, MODEL), axis_types=(AxisType.Explicit,) * 2)


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def use_cpu_cores(most: int = 8) -> None:
    """Gives JAX one CPU device for each core that this process may use, up to `most`.

    XLA spreads a small tile over threads badly, and a shard for each core needs none. Call it before any JAX
    operation. It leaves accelerators alone, and also a count that was set already.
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
    """`count` simulated CPU devices a process. JAX fixes them at its first operation, so call this first."""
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


def devices_or_stand_ins(count: int) -> Sequence[jax.Device]:
    """This machine's accelerators, if it has that many; else simulated CPU devices."""
    require_positive(devices=count)
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()[:count] if jax.device_count() >= count else simulate_devices(count)
