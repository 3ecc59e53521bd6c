"""hypdist's own mesh, on real or simulated devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from hypdist.errors import UsageError, require_positive

DATA = "data"
MODEL = "model"


def make_mesh(data: int = 1, model: int | None = None, *, devices: Sequence[Any] | None = None) -> Mesh:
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
    return jax.make_mesh((data, model), (DATA, MODEL), devices=devices[:size])


def simulate_devices(count: int) -> Sequence[Any]:
    """`count` simulated CPU devices. JAX fixes their number at its first operation, so call this first."""
    require_positive(simulate=count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:  # JAX has started, perhaps with enough of them.
        pass
    else:
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices("cpu")
    if len(devices) < count:
        raise UsageError(
            f"cannot simulate {count} devices: JAX has already started with {len(devices)}; "
            f"call hypdist.testing.simulate_devices({count}) before any JAX operation"
        )
    return devices[:count]
