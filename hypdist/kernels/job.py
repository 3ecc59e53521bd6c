"""All that the choice of a back end depends on."""

from __future__ import annotations

import re
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from hypdist.kernels.blocks import Shape
from hypdist.kernels.tile import Formula


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str

    @classmethod
    def of(cls, mesh: AbstractMesh) -> Device:
        """The mesh's kind of device, which need not be present; without a mesh, JAX's default one."""
        device = mesh.abstract_device or jax.devices()[0]
        return cls("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind)

    def present(self) -> jax.Device | None:
        """One of this process's devices of that kind, or None."""
        return next((device for device in jax.local_devices() if device.device_kind == self.kind), None)

    @property
    def is_hopper(self) -> bool:
        """By its compute capability. An absent card has only a name to go by."""
        if self.platform != "gpu":
            return False
        capability = getattr(self.present(), "compute_capability", None)
        return capability == "9.0" if capability else bool(re.search(r"\bG?H\d{2,3}", self.kind))


class Job(NamedTuple):
    """One device's part in a loss."""

    device: Device
    work: Shape
    dim: int
    formula: Formula
    dtype: np.dtype
    shared: bool = False
    """Whether the mesh spans several processes."""
